"""Finds what a model carries from one call to the next, and refuses what no program can hold."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_tpu.backend.containers import tensors_in
from torch_tpu.backend.session import Call, Session
from torch_tpu.backend.snapshot import Slot, Snapshot, overwrite
from torch_tpu.frontend.tracer import is_dense
from torch_tpu.ir.errors import TpuError
from torch_tpu.tools.inspection import Arguments, copied, quiet_call

_MAX_CALLS = 66  # to tell apart states that start as one tensor, as in a queue of 64
_DECISIONS = 3  # tests of one unknown value, for which every outcome is tried


class Step(NamedTuple):
    """A call that is like all later ones. `before` and `after` are the model around it."""

    call: Call
    result: Any
    before: Snapshot
    after: Snapshot

    @property
    def rebound(self) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """The old and the new tensor at each path that got another of the same kind."""
        paths = (path for path in self.after.changed_since(self.before) if path in self.before.slots)
        pairs = {path: (self.before.slots[path].value, self.after.slots[path].value) for path in paths}
        return {path: pair for path, pair in pairs.items() if _alike(*pair)}

    @property
    def irregular(self) -> list[str]:
        """The other paths that changed, without those inside them."""
        rebound = self.rebound
        paths = dict.fromkeys(path for path in self.after.changed_since(self.before) if path not in rebound)
        return [path for path in paths if path.rpartition(".")[0] not in paths]

    @property
    def splits(self) -> bool:
        """Whether paths that shared a tensor no longer do, so that the call's graph took two values for one."""
        nexts = dict(self.rebound.values())
        olds = ((path, slot.value) for path, slot in self.before.slots.items() if isinstance(slot.value, torch.Tensor))
        return any(
            x in nexts and path in self.after.slots and self.after.slots[path].value is not nexts[x] for path, x in olds
        )


def _alike(old: Any, new: Any) -> bool:
    tensors = isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)
    return tensors and is_dense(old) and is_dense(new) and (old.shape, old.dtype) == (new.shape, new.dtype)


def steady_step(session: Session, arguments: Arguments, start: Snapshot) -> tuple[Step, list[str]]:
    """Calls the model until it has set itself up. Also gives the paths that it set up on the way."""
    before, settled = start, list[str]()
    for number in range(_MAX_CALLS):
        call, result = quiet_call(session, arguments, tracing=True, before=start)
        step = Step(call, result, before, session.snapshot(*arguments))
        if _frees_frozen_states(step):
            before.restore()
        elif step.splits or (step.irregular and before is start) or (number < 2 and _new_tensors(step)):
            before, settled = step.after, settled or step.irregular or [*step.rebound]
        else:
            break
    return step, settled


def _new_tensors(step: Step) -> bool:
    return any(path not in step.before.slots or step.before.slots[path].value is None for path in step.irregular)


def _frees_frozen_states(step: Step) -> bool:
    """Makes inputs of any weights that the call turned out to replace, and says whether there were some."""
    replaced, found = {old for old, _ in step.rebound.values()}, False
    for site, _, args, *_ in step.call.visits[:1]:
        if positions := [position for position in site.weights if args[position] in replaced]:
            site.release(positions, args)
            found = True
    return found


def initial_value(step: Step, start: Snapshot, x: torch.Tensor) -> tuple[str, torch.Tensor]:
    """The path of a state's tensor, and its value at the export. One that the first call makes starts as zeros."""
    path = next(path for path, slot in step.before.slots.items() if slot.value is x)
    first: Any = start.slots[path].value if path in start.slots else None
    if not _alike(first, x):
        return path, torch.zeros_like(x)
    return path, start.values.get(first, first).detach()


def refuse_unheld(step: Step, watch: "Watch") -> None:
    """Refuses a model whose outputs depend on something that changes, and is no tensor of a fixed shape."""
    for path in step.irregular:
        slot = step.after.slots[path]
        if _reaches_outputs(slot, step.after, watch):
            raise TpuError(_unheld(path, slot))


def refuse_other_start(
    step: Step, start: Snapshot, settled: Sequence[str], states: Sequence[torch.Tensor], watch: "Watch"
) -> None:
    """Refuses a model that sets itself up, unless its later calls, from the states' initial values, do the same."""
    if not settled:
        return
    start.restore()
    expected = watch.stream()
    step.before.restore()
    for x in states:
        overwrite(x, initial_value(step, start, x)[1])
    if not _same(watch.stream(), expected):
        names = ", ".join(settled[:5])
        raise TpuError(
            f"The model's first call sets {names}, and computes otherwise than a later call would from zeros. "
            "A program runs one graph on every call. Give each its starting value in __init__, or call the model "
            "before the export, until it has set itself up."
        )


def _unheld(path: str, slot: Slot) -> str:
    if isinstance(slot.value, torch.Tensor) or slot.content is not None:
        what, remedy = "its size changes", "Keep it in a tensor of a fixed shape, such as a static cache"
    else:
        what, remedy = f"it is a Python {type(slot.value).__name__}", "Keep it in a tensor, with register_buffer"
    return f"{path} changes on each call and affects the outputs, and a program cannot hold it: {what}. {remedy}."


def _reaches_outputs(slot: Slot, model: Snapshot, watch: "Watch") -> bool:
    """Runs the model with an unknown in the slot's place, and takes each branch that depends on it both ways."""
    model.restore()
    expected = watch.stream()
    for outcomes in itertools.product((True, False), repeat=_DECISIONS):
        model.restore()
        unknown = _Unknown(outcomes)
        holder = slot.owner[slot.key]
        slot.owner[slot.key] = _replaced(holder, slot.value, unknown)
        try:
            if not _same(watch.stream(), expected):
                return True
        except Exception:  # something needed its value
            return True
        if not unknown.asked:
            break
    return False


def _replaced(holder: Any, old: Any, new: Any) -> Any:
    if holder is old or not isinstance(holder, tuple):
        return new if holder is old else holder
    items = [_replaced(item, old, new) for item in holder]
    return type(holder)(*items) if hasattr(holder, "_fields") else tuple(items)


class _Unknown:
    """Takes part in any bookkeeping, and gives `outcomes` in turn when tested. No number or tensor comes out of it."""

    def __init__(self, outcomes: Sequence[bool]) -> None:
        self.asked, self._outcomes = False, itertools.cycle(outcomes)

    def __bool__(self) -> bool:
        self.asked = True
        return next(self._outcomes)

    def __len__(self) -> int:
        return 2**20 * bool(self)

    def __iter__(self) -> Iterator[Any]:
        raise TypeError

    def __format__(self, _: str) -> str:
        return "?"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *_: Any, **__: Any) -> Any:
        return self

    @classmethod
    def __torch_function__(cls, _: Any, __: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls((True,))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    setattr(_Unknown, f"__{_name}__", _Unknown.__call__)
    setattr(_Unknown, f"__r{_name}__", _Unknown.__call__)
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "getitem", "setitem", "delitem"):
    setattr(_Unknown, f"__{_name}__", _Unknown.__call__)


class Watch(NamedTuple):
    """Runs the model in eager. What counts is its result, or the results of `modules` if there are any."""

    eager: Callable[..., Any]
    arguments: Arguments
    modules: Sequence[torch.nn.Module]

    def stream(self) -> list[Any]:
        """What two calls give, on inputs that are not the example's, since a model may have kept that."""
        seen, noise = list[Any](), torch.Generator().manual_seed(0)

        def note(result: Any) -> None:
            seen.extend((path, y.clone()) for path, y in tensors_in(result))
            seen.extend(_numbers(result))

        def other(x: torch.Tensor) -> torch.Tensor:
            if not x.is_floating_point() or isinstance(x, torch.nn.Parameter):
                return x
            gain, offset = torch.rand((2, *x.shape), generator=noise).to(x)
            return x * (1 - gain / 2) + offset / 8

        with ExitStack() as stack, torch.no_grad():
            for module in self.modules:
                stack.enter_context(module.register_forward_hook(lambda _, __, result: note(result)))
            for _ in range(2):
                args, kwargs = tree_map_only(torch.Tensor, other, copied(self.arguments))
                if not self.modules:
                    note(self.eager(*args, **kwargs))
                    continue
                with suppress(Exception):  # what comes after the cut is not exported
                    self.eager(*args, **kwargs)
        return seen


def _numbers(result: Any) -> list[Any]:
    """A program returns these as constants."""
    return [("", leaf) for leaf in tree_leaves(result) if isinstance(leaf, int | float | _Unknown)]


def _same(first: list[Any], second: list[Any]) -> bool:
    def close(a: Any, b: Any) -> bool:
        if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
            return type(a) is type(b) and a == b
        size = float(b.nan_to_num(0, 0, 0).abs().max()) if b.numel() and b.is_floating_point() else 0
        return a.shape == b.shape and torch.allclose(a, b, rtol=0, atol=1e-5 * size, equal_nan=True)

    return len(first) == len(second) and all(
        p == q and close(a, b) for (p, a), (q, b) in zip(first, second, strict=True)
    )
