"""Users' own decompositions."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes as unrecorded
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_tpu.frontend.decompositions.registry import DECOMPOSITIONS, F
from torch_tpu.frontend.recorder import Recorder
from torch_tpu.fx_ir.graph import is_random, op_name
from torch_tpu.ir.errors import TpuError

# Two spellings of one function may differ by this many roundings of the largest result.
_ROUNDINGS = {torch.float16: 8, torch.bfloat16: 8}
_ROUNDINGS_IN_F32 = 1024


def register_decomposition(op: Any) -> Callable[[F], F]:
    """A decorator for a function that spells `op` with supported ops, so that it runs on the device.

    `op` is an overload such as `torch.ops.my.op.default`, all overloads such as `torch.ops.my.op`, or what
    `torch.library.custom_op` returned. The function takes the op's arguments, and may decline with `NotImplemented`.
    Whenever a model that uses the op is traced, the function's result is checked against the op's own.
    """
    op = getattr(op, "_opoverload", op)
    if not isinstance(op, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        raise TpuError(f"register_decomposition takes an op, such as torch.ops.my.op.default, and was given {op!r}.")
    named = [op] if isinstance(op, torch._ops.OpOverload) else [getattr(op, name) for name in op.overloads()]
    overloads = [each for each in named if not each._schema.is_mutable and not is_random(each)]
    if not overloads:
        raise TpuError(
            f"{op} writes to its arguments or draws random numbers, so a decomposition could not be checked. "
            "Register one for an op that only returns its results."
        )

    def register(function: F) -> F:
        for each in overloads:
            DECOMPOSITIONS[each] = _Checked(each, function)
        return function

    return register


class _Checked:
    def __init__(self, op: Any, function: Callable[..., Any]) -> None:
        self.op, self.function = op, function
        before = DECOMPOSITIONS.get(op) or DECOMPOSITIONS.get(op.overloadpacket)
        self.built_in: Callable[..., Any] | None = before.built_in if isinstance(before, _Checked) else before
        self.running = threading.local()

    def __call__(self, t: Recorder, *values: Any) -> Any:
        """Inside the function, the op means what it did before."""
        if not getattr(self.running, "now", False) and (result := self._spelt(t, values)) is not NotImplemented:
            return result
        return self.built_in(t, *values) if self.built_in else NotImplemented

    def _spelt(self, t: Recorder, values: tuple[Any, ...]) -> Any:
        with unrecorded():
            copies = tree_map_only(Tensor, Tensor.clone, values)
            expected = self._call(self.op, copies)
        self.running.now = True
        try:
            with t.scope(op_name(self.op)):
                result = self._call(self.function, values)
        finally:
            self.running.now = False
        if result is not NotImplemented:
            with unrecorded():
                self._check(result, expected, "its result differs from the op's")
                self._check(_tensors(values), _tensors(copies), "it changes an argument, which the op does not")
        return result

    def _call(self, function: Callable[..., Any], values: tuple[Any, ...]) -> Any:
        pairs = list(zip(self.op._schema.arguments, values, strict=False))
        return function(*(x for a, x in pairs if not a.kwarg_only), **{a.name: x for a, x in pairs if a.kwarg_only})

    def _check(self, actual: Any, expected: Any, fault: str) -> None:
        found, wanted = tree_leaves(actual), tree_leaves(expected)
        if len(found) != len(wanted):
            raise self._error(f"it gives {len(found)} results, and the op {len(wanted)}.")
        try:
            for got, want in zip(found, wanted, strict=True):
                torch.testing.assert_close(got, want, rtol=0, atol=_allowance(want), equal_nan=True)
        except (AssertionError, TypeError) as error:
            raise self._error(f"{fault}. {' '.join(str(error).split())}") from None

    def _error(self, fault: str) -> TpuError:
        name = getattr(self.function, "__qualname__", self.function)
        return TpuError(f"The decomposition {name} of {self.op} is wrong: {fault} Correct it.")


def _tensors(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor)]


def _allowance(x: Any) -> float:
    if not isinstance(x, Tensor) or not x.numel() or not (x.is_floating_point() or x.is_complex()):
        return 0.0
    largest = float(x.abs().nan_to_num(0, 0).max())
    return largest * torch.finfo(x.dtype).eps * _ROUNDINGS.get(x.dtype, _ROUNDINGS_IN_F32)
