"""The noise that each rounding adds to a graph's outputs, from one backward pass in a random direction.

The gradient at a tensor says how much an error there counts, so one pass judges every tensor. It holds to first order
only: the result says what to try, and a real run judges it.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import fx

from torch_tpu.diagnostics.parts import LEAST_VALUES, parts_of
from torch_tpu.fx_ir.composites import Pointwise
from torch_tpu.fx_ir.graph import is_f32, layer_of, operand, run, shape_of, with_bodies
from torch_tpu.ir.tensors import DType, TensorType
from torch_tpu.quant.scales import FINE_TABLE_BITS
from torch_tpu.tools.fidelity.roundings import Rounding

_LEAST_GAIN = 1e-3  # a gradient sees nothing through a step or a saturated function, so local noise counts this much
_WEIGHED_ROWS, _MOST_WHOLE = 4, 2**16  # of a tensor with more values than that
_BLOCK = 2**24 + 1  # values, whose bytes the C library is sure to map apart from its heap
_MOST_WEIGHED = 2**26  # values, past which fewer rows are weighed


class Probe:
    """For one call of so many `rows`, of which a few stand for all, to bound the memory that errors take."""

    def __init__(self, found: Sequence[Rounding], rows: int) -> None:
        self.noise, self._rows, self._values = np.zeros(len(found)), rows, 1
        self._spare = torch.empty(0, dtype=torch.bfloat16)
        self._by_key = defaultdict(list)
        for number, rounding in enumerate(found):
            self._by_key[rounding.origin.layer.key].append((number, rounding))
        self._table_inputs: dict[fx.Node, torch.Tensor] = {}

    def watching(self, graph: fx.Graph) -> Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]:
        with torch.inference_mode(False):
            _thaw_constants(graph)
        self._values += sum(math.prod(shape_of(node)) for node in graph.nodes if is_f32(node) and node.op != "get_attr")
        return partial(run, graph, watch=self._watch)

    def noise_at(self, forward: Callable[[], list[torch.Tensor]]) -> np.ndarray:
        """For each rounding, its noise over the signal, summed over the parts of what `forward` returns."""
        with torch.inference_mode(False), torch.enable_grad():
            with torch.autograd.graph.saved_tensors_hooks(self._saved, _restored):
                ends, random = [y for y in forward() if y.requires_grad], np.random.default_rng(0)
            with contextlib.suppress(RuntimeError):  # an op has no derivative: what lies before it has only local noise
                torch.autograd.backward(ends, [_direction(y.detach().numpy(), random) for y in ends])
        return np.nan_to_num(self.noise, nan=0.0, posinf=1.0)

    def _watch(self, node: fx.Node, y: Any) -> None:
        if not is_f32(node) or not isinstance(y, torch.Tensor) or not y.numel():
            return
        if not y.requires_grad and layer_of(node).key in self._by_key:
            y.requires_grad_()
        values = self._first_rows(y.detach())
        tables = (user for user in node.users if isinstance(user.target, Pointwise) and operand(user) is node)
        self._table_inputs.update(dict.fromkeys(tables, values))
        for number, error in self._errors(node, values):
            self.noise[number] += _LEAST_GAIN * min(_power(error) / (_power(values) or 1.0), 1.0)
            if y.requires_grad:
                y.register_hook(partial(self._weigh, number, self._halved(error)))

    def _saved(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.dtype]:
        return self._halved(x.detach()) if x.requires_grad else x, x.dtype

    def _halved(self, x: torch.Tensor) -> torch.Tensor:
        """Gradients need only be rough. Copies share large blocks, or they would pin holes all over the heap."""
        if len(self._spare) < x.numel():
            self._spare = torch.empty(max(x.numel(), _BLOCK), dtype=torch.bfloat16)
        place, self._spare = self._spare.tensor_split([x.numel()])
        return place.view(x.shape).copy_(x)

    def _first_rows(self, y: torch.Tensor) -> torch.Tensor:
        is_large = y.ndim > 1 and y.numel() > _MOST_WHOLE and not len(y) % self._rows
        weighed = min(max(_MOST_WEIGHED * self._rows // self._values, 1), _WEIGHED_ROWS)
        return y[: len(y) // self._rows * weighed] if is_large else y

    def _errors(self, node: fx.Node, y: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
        """The error that each rounding leaves in this node. For weights it is a deviation for each channel."""
        for number, (_, origin, *_, kind, variance) in self._by_key.get(layer_of(node).key, ()):
            axis = origin.order[-1] if origin.order else None
            if kind is not None:
                yield number, _rounding_error(y, kind, axis)
            elif variance is not None:
                yield number, _along(np.sqrt(variance), y, axis)
        x = self._table_inputs.pop(node, None)
        if x is not None:
            for number, rounding in self._by_key.get(layer_of(operand(node)).key, ()):
                if rounding.type and rounding.type.dtype is DType.I16:
                    table = _interpolated(node.target, x, float(np.max(rounding.type.scale)))
                    yield number, table.sub_(y).nan_to_num_(0, 0, 0)

    def _weigh(self, number: int, error: torch.Tensor, gradient: torch.Tensor) -> None:
        """Errors that are alike over many positions, as clipping is, add up to more than independent ones."""
        effect = (self._first_rows(gradient) * error).nan_to_num_(0, 0, 0)
        together = effect.reshape(len(effect), -1).sum(1) if error.shape == effect.shape and effect.ndim else effect
        self.noise[number] += (
            max(_power(each) * each.numel() for each in (effect, together)) * gradient.numel() / effect.numel()
        )


def _thaw_constants(graph: fx.Graph) -> None:
    """Autograd cannot hold a tensor that was made in inference mode."""
    for node in (node for part in with_bodies(graph) for node in part.nodes):
        if isinstance(node.target, Pointwise):
            _thaw_constants(node.target.graph)
        elif node.op == "get_attr" and node.meta["value"].is_inference():
            node.meta["value"] = node.meta["value"].clone()


def _power(x: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(x, dtype=torch.float32)) ** 2 / x.numel()


def _along(values: Any, y: torch.Tensor, axis: int | None) -> torch.Tensor:
    """One number, or one for each channel, shaped to broadcast against `y`."""
    each = torch.tensor(values, dtype=torch.float32).reshape(-1)
    fits = axis is not None and axis < y.ndim and y.shape[axis] == len(each)
    return each.view(-1, *[1] * (y.ndim - 1 - axis)) if fits and axis is not None else each.mean()


def _rounding_error(y: torch.Tensor, kind: TensorType, axis: int | None) -> torch.Tensor:
    scale = _along(kind.scale, y, axis)
    steps = (y / scale).round_().clamp_(kind.qmin - kind.zero_point, kind.qmax - kind.zero_point)
    return steps.mul_(scale).sub_(y).nan_to_num_(0, 0, 0)


def _interpolated(function: Any, x: torch.Tensor, scale: float) -> torch.Tensor:
    """As a table of 16-bit inputs gives it."""
    gap = scale * 2 ** (16 - FINE_TABLE_BITS)
    below = (x / gap).floor() * gap
    return torch.lerp(function(below), function(below + gap), (x - below) / gap)


def _restored(saved: tuple[torch.Tensor, torch.dtype]) -> torch.Tensor:
    return saved[0].to(saved[1])


def _direction(y: np.ndarray, random: np.random.Generator) -> torch.Tensor:
    """Random signs, scaled so that an error counts against the spread of each part that it falls in."""
    y = np.nan_to_num(np.atleast_1d(y), nan=0, posinf=0, neginf=0).reshape(y.shape or (1,))
    total = np.zeros(y.shape, np.float32)
    indices: list[Any] = [..., *(np.ix_(*part) for part in parts_of(y))]
    for index in indices:
        values, signs = y[index], random.integers(0, 2, y[index].shape).astype(np.float32) * 2 - 1
        if values.shape[-1] >= LEAST_VALUES and values.ndim <= 3:
            values, signs = (each - each.mean(-1, keepdims=True) for each in (values, signs))
        elif values.size >= LEAST_VALUES:
            values = values - values.mean()
        total[index] += signs / (np.linalg.norm(values.astype(np.float64)) or np.inf)
    return torch.from_numpy(total)
