"""One place in one model's call where a Dynamo graph runs, with what has been compiled for it at each input shape."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import fx

from torch_tpu.backend.batch_reuse import AnyBatch, batched_arguments
from torch_tpu.backend.drift import InputWatch
from torch_tpu.backend.dynamo_graph import Captured, Context, Segment
from torch_tpu.backend.eager_semantics import Overlap
from torch_tpu.backend.weight_changes import WeightWatch
from torch_tpu.compiler.pipeline import Compiled, HostOp, host_op
from torch_tpu.frontend.tracer import TrainMode, Untraceable, WeightWritten, is_dense
from torch_tpu.quant.weights.cache import WeightCache

MAX_VARIANTS = 32  # input shapes kept for each site; the least recently used goes first
BORROWED_CALLS = 32  # at one batch size, before it gets a program of its own
_MOST_SHARES = 64  # of another size's program in one call


@dataclass(eq=False)
class Variant:
    """A site at one input shape. It was captured, or else it trains, or the host runs all of it for `refusal`."""

    captured: Captured | None
    refusal: HostOp | None = None
    compiled: Compiled | None = None
    observed: fx.Graph | None = None
    watch: InputWatch | None = None
    overlap: Overlap | None = None  # if it writes to arguments
    noted: bool = False  # by the session
    cached: dict[int, torch.Tensor] = field(default_factory=dict)  # copies of the site's `loose` constants


def _geometry(x: Any) -> Hashable:
    if not isinstance(x, torch.Tensor):
        return repr(x)
    return (x.shape, x.stride(), x.dtype) if x.layout is torch.strided and not x.is_nested else None


class Site:
    """Sorts a graph's tensor arguments into `weights`, which are constants, and `inputs`.

    An attribute, or an item of one, that gets new values is `loose`. It stays a constant for as long as each shape sees
    one value, as in a cache of anchors, and otherwise is state, and an input. `states` names those that calls are known
    to change.
    """

    def __init__(
        self, segment: Segment, args: Sequence[Any], context: Context, states: Container[str], cache: WeightCache
    ) -> None:
        self.segment, self.states, self.cache, self.lock = segment, states, cache, threading.RLock()
        self.last_call, names, passed = 0, context.names, context.passed
        tensors = {position: x for position, x in enumerate(args) if isinstance(x, torch.Tensor)}
        self._contained = {
            position
            for position, x in tensors.items()
            if context.by_caller  # an older table has them as inputs
            and id(x) not in names.tensors
            and id(x) in names.contained
            and segment.sources[position].parts[:-1] not in segment.containers
        }
        held = {n for n, x in tensors.items() if id(x) in names.tensors or segment.sources[n].held} | self._contained
        self.names = {
            position: (names.tensors.get(id(x)) or [".".join(segment.sources[position].parts)])[0]
            for position, x in tensors.items()
            if isinstance(x, torch.nn.Parameter) or (id(x) not in passed and position in held)
        }
        changing = {*segment.rebound, *segment.written}
        self.weights = {position: name for position, name in self.names.items() if position not in changing}
        if len(self.names) == len(tensors):
            self.weights = {
                position: name for position, name in self.weights.items() if id(args[position]) not in passed
            }
        self.loose = {position for position, name in self.weights.items() if name in states}
        owners = (names.modules.get(name.rpartition(".")[0]) for name in self.weights.values())
        self.owners = {module for module in owners if module is not None}
        self._reset(args)

    def _reset(self, args: Sequence[Any]) -> None:
        self.inputs = [position for position in range(len(args)) if position not in self.weights]
        self._fixed = [position for position in self.weights if position not in self.loose]
        self.watch = WeightWatch([args[position] for position in self._fixed])
        self.cache = self.cache.trusting(self.watch.addresses)
        self._borrowed = Counter[Hashable]()
        self.variants: OrderedDict[tuple[Hashable, ...], Variant] = OrderedDict()

    def release(self, positions: Iterable[int], args: Sequence[Any]) -> None:
        """Makes inputs of these weights."""
        for position in positions:
            del self.weights[position]
            self.loose.discard(position)
        self._reset(args)

    def refresh(self, args: Sequence[Any]) -> bool:
        """Forgets what was compiled if the weights have changed, and says whether they have."""
        if self.watch.holds([args[position] for position in self._fixed]):
            return False
        for position, old in zip(self._fixed, self.watch.weights, strict=True):
            is_attribute = not self.segment.sources[position].held and not isinstance(old, torch.nn.Parameter)
            may_vary = self.weights[position] in self.states or position in self._contained
            if may_vary or (is_attribute and args[position] is not old):
                self.loose.add(position)
        self._reset(args)
        return True

    @cached_property
    def _batched(self) -> frozenset[int]:
        return batched_arguments(self.segment.module)

    def _key(self, args: Sequence[Any]) -> tuple[Hashable, ...]:
        return tuple(_geometry(args[position]) for position in (*self.inputs, *self.loose))

    def borrowed(self, args: Sequence[Any]) -> tuple[Variant, Compiled] | None:
        """For a shape with no program: a variant that differs only in batch size, and how to run that."""
        if self.loose or not self.variants or not self._batched:
            return None
        own = self.variants.get(key := self._key(args))
        if (own and own.compiled) or self._borrowed[key] >= BORROWED_CALLS:
            return None
        count, found = next(len(args[n]) for n in self._batched if isinstance(args[n], torch.Tensor)), []
        for other, variant in self.variants.items():
            if variant.captured and variant.compiled and self._without_batch(other) == self._without_batch(key):
                lent = AnyBatch.of(variant.captured, variant.compiled, self._batched)
                found += [(variant, lent)] if lent and count <= _MOST_SHARES * lent.size else []
        if not found:
            return None
        self._borrowed[key] += 1
        variant, lent = min(found, key=lambda pair: (-count % pair[1].size, -pair[1].size))
        return variant, lent.compiled

    def _without_batch(self, key: tuple[Any, ...]) -> list[Hashable]:
        """A batched argument is a tensor, or the batch size itself."""
        return [
            (isinstance(own, tuple) and (own[0][1:], *own[1:])) if position in self._batched else own
            for position, own in zip(self.inputs, key, strict=True)
        ]

    def variant(self, args: Sequence[Any], context: Callable[[], Context]) -> Variant:
        if variant := self.variants.get(key := self._key(args)):
            if not (moving := [position for position, x in variant.cached.items() if not x.equal(args[position])]):
                self.variants.move_to_end(key)
                return variant
            self.release(moving, args)
            return self.variant(args, context)
        cached = {position: args[position].detach().clone() for position in self.loose if is_dense(args[position])}
        try:
            captured = self.segment.capture(args, self.weights, context())
            overlap = Overlap(captured.trace.mutated, args) if captured.trace.mutated else None
            variant = Variant(captured, overlap=overlap, cached=cached)
        except WeightWritten as written:
            self.release(written.args, args)
            return self.variant(args, context)
        except TrainMode:
            variant = Variant(None)
        except Untraceable as reason:
            cause, name, source = reason.args
            variant = Variant(None, host_op(name, f"{cause}, so its whole graph runs on the host", source))
        self.variants[key] = variant
        if len(self.variants) > MAX_VARIANTS:
            self.variants.popitem(last=False)
        return variant

    def written(self, variant: Variant) -> set[str]:
        """The names of the model's tensors that the graph writes or rebinds."""
        positions = (*self.segment.rebound, *(variant.captured.trace.mutated if variant.captured else ()))
        return {self.names[position] for position in positions if position in self.names}
