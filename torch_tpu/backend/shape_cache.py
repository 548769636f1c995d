"""One place in one model's call where a Dynamo graph runs, with what has been compiled for it at each input shape."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from torch_tpu.backend.dynamo_graph import Captured, Counts, Segment
from torch_tpu.backend.module_paths import ModelNames
from torch_tpu.backend.weight_changes import WeightWatch
from torch_tpu.compiler.pipeline import Compiled, HostOp, host_op
from torch_tpu.frontend.tracer import TrainMode, Untraceable, WeightWritten
from torch_tpu.quant.weights.integers import WeightCache

MAX_VARIANTS = 32  # input shapes kept for each site; the least recently used goes first


@dataclass(eq=False)
class Variant:
    """A site at one input shape. It was captured, or else it trains, or the host runs all of it for `refusal`."""

    captured: Captured | None
    refusal: HostOp | None = None
    compiled: Compiled | None = None
    observed: fx.Graph | None = None


def _geometry(x: Any) -> Hashable:
    if not isinstance(x, torch.Tensor):
        return repr(x)
    return (x.shape, x.stride(), x.dtype) if x.layout is torch.strided and not x.is_nested else None


class Site:
    """`passed` are the ids of the call's own tensors, which are never weights unless they are parameters."""

    def __init__(self, segment: Segment, args: Sequence[Any], names: ModelNames, passed: set[int]) -> None:
        self.segment, self.lock = segment, threading.RLock()
        self.last_call = 0
        tensors = {position: x for position, x in enumerate(args) if isinstance(x, torch.Tensor)}
        self.weights = {
            position: (names.tensors.get(id(x)) or [".".join(segment.sources[position].parts)])[0]
            for position, x in tensors.items()
            if isinstance(x, torch.nn.Parameter)
            or (id(x) not in passed and (id(x) in names.tensors or segment.sources[position].held))
        }
        if len(self.weights) == len(tensors):
            self.weights = {
                position: name for position, name in self.weights.items() if id(args[position]) not in passed
            }
        self.owners = {
            module
            for name in self.weights.values()
            if (module := names.modules.get(name.rpartition(".")[0])) is not None
        }
        self.reset(args)

    def reset(self, args: Sequence[Any]) -> None:
        self.inputs = [position for position in range(len(args)) if position not in self.weights]
        self.watch = WeightWatch([args[position] for position in self.weights])
        self.variants: OrderedDict[Hashable, Variant] = OrderedDict()
        self.cache = WeightCache()

    def refresh(self, args: Sequence[Any]) -> bool:
        """Forgets what was compiled if the weights have changed, and says whether they have."""
        if self.watch.holds([args[position] for position in self.weights]):
            return False
        for position, old in zip(list(self.weights), self.watch.weights, strict=True):
            # An attribute that gets a new tensor between calls is state, not a weight.
            if (
                args[position] is not old
                and not self.segment.sources[position].held
                and not isinstance(old, torch.nn.Parameter)
            ):
                del self.weights[position]
        self.reset(args)
        return True

    def _key(self, args: Sequence[Any]) -> Hashable:
        return tuple(_geometry(args[position]) for position in self.inputs)

    def variant(self, args: Sequence[Any], names: Callable[[], ModelNames], counts: Counts | None) -> Variant:
        key = self._key(args)
        if key in self.variants:
            self.variants.move_to_end(key)
            return self.variants[key]
        try:
            variant = Variant(self.segment.capture(args, self.weights, names(), counts or Counter()))
        except WeightWritten as written:
            del self.weights[written.args[0]]
            self.reset(args)
            return self.variant(args, names, counts)
        except TrainMode:
            variant = Variant(None)
        except Untraceable as reason:
            cause, name, source = reason.args
            variant = Variant(None, host_op(name, f"{cause}, so its whole graph runs on the host", source))
        self.variants[key] = variant
        if len(self.variants) > MAX_VARIANTS:
            self.variants.popitem(last=False)
        return variant
