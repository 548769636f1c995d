"""Runs kept calls again in integers, and judges the results against float."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import fx

from torch_tpu.backend.kept_samples import KeptSamples, Link, Sample, judged
from torch_tpu.compiler.options import Settings
from torch_tpu.compiler.pipeline import Compiled, DeviceStage, compile_graph, fold, lower_stages
from torch_tpu.diagnostics.similarity import centred_cosine
from torch_tpu.frontend.roles import place_of
from torch_tpu.fx_ir.graph import is_f32, is_random, layer_of, outputs_of, run
from torch_tpu.ir.float_graph import FloatGraph
from torch_tpu.quant.policy import Policy
from torch_tpu.quant.weights.cache import WeightCache
from torch_tpu.tools.fidelity.noise_gains import Probe
from torch_tpu.tools.fidelity.roundings import Rounding, narrow_keys, roundings

_MOST_STARTS = 4  # ways into the model that are checked, such as a first step and the later ones
_MOST_SHAPES = 3  # of each, since each takes a compilation
_ENOUGH_ROWS = 4  # after which no other shape is compiled, and the backward pass takes no other sample
_VOCABULARY, _COUNTABLE_ROWS = 2000, 100  # the least classes and rows at which changed winners are counted

Step = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]


class Verdict(NamedTuple):
    """The centred cosine of the worst part of any output, and where that is.

    Scores over a vocabulary have many near ties, so their winner changes at far less noise than the cosine shows.
    `flipped` is the share of such rows in which it did.
    """

    cosine: float
    where: str
    flipped: float = 0.0

    @property
    def loss(self) -> float:
        """A cosine of 0.99 counts as much as 7 % of winners changed. Flips grow with the root of the noise."""
        return max(1 - self.cosine, 2 * self.flipped**2)


class Replay:
    """Calls of one shape. `compiled` is from the latest run, and `reusable` if a real call would build the same."""

    def __init__(self, start: int, samples: list[Sample], policy: Policy) -> None:
        self.start = start
        self.samples, self.variants = samples, [each.variant for each in samples[0].runs]
        captured = [variant.captured for variant in self.variants if variant.captured]
        self.graphs = [fold(each.trace.graph, each.roles, policy) for each in captured]
        self.ends = list(dict.fromkeys(end for link in samples[0].expected for end in self._ends(link)))
        self._as_called = self.ends == list(samples[0].expected)
        self.compiled, self.reusable = list[Compiled](), False

    def _ends(self, link: Link) -> Iterator[Link]:
        """A class or a position flips at any near tie, so the last floats before it are judged in its place."""
        graph = self.graphs[link.number]
        seen = set(pending := [outputs_of(graph)[link.place]])
        while pending:
            if (node := pending.pop()).op != "call_function":
                continue
            if is_f32(node):
                yield Link(link.number, link.place if len(seen) == 1 else place_of(graph, node))
            else:
                pending += [x for x in node.all_input_nodes if x not in seen]
                seen.update(pending)

    @cached_property
    def expected(self) -> list[list[torch.Tensor]]:
        if set(self.ends) <= self.samples[0].expected.keys():
            return [[sample.expected[end] for end in self.ends] for sample in self.samples]
        return [self._through(sample, [partial(run, graph) for graph in self.graphs]) for sample in self.samples]

    @property
    def stages(self) -> list[DeviceStage]:
        return [stage for compiled in self.compiled for stage in compiled.device_stages]

    def name(self, end: Link) -> str:
        return layer_of(outputs_of(self.graphs[end.number])[end.place]).name

    def run(self, settings: Settings, cache: WeightCache) -> list[list[torch.Tensor]]:
        with warnings.catch_warnings(record=True, action="always") as said:  # the first real call will say the same
            self.compiled = [compile_graph(graph, settings, cache) for graph in self.graphs]
            results = [self._through(sample, self.compiled) for sample in self.samples]
        self.reusable = self._as_called and not said and not any(stage.rows for stage in self.stages)
        return results

    def noises(self, policy: Policy) -> Iterator[tuple[Rounding, float]]:
        """Each rounding of the latest run, with the noise that it is estimated to add to the outputs."""
        pairs = zip(self._sources, self.stages, strict=True)
        found = [each for source, stage in pairs for each in roundings(source, stage.graph, policy)]
        probed = []
        for stage in self.stages:
            stage.forget_program()  # its packed weights make room for the probe
        for sample in _enough(self.samples, lambda sample: sample.rows):
            probe = Probe(found, sample.rows)
            probed.append(probe.noise_at(partial(self._through, sample, [*map(probe.watching, self.graphs)])))
        return zip(found, np.mean(probed, 0).tolist(), strict=True)

    def narrow_keys(self, policy: Policy) -> set[str]:
        pairs = zip(self._sources, self.stages, strict=True)
        return {key for source, stage in pairs for key in narrow_keys(source, stage.graph, policy)}

    def _through(self, sample: Sample, steps: Sequence[Step]) -> list[torch.Tensor]:
        made: list[list[torch.Tensor]] = []
        for step, (_, inputs) in zip(steps, sample.runs, strict=True):
            made.append(step([made[x.number][x.place] if isinstance(x, Link) else x.clone() for x in inputs]))
        return [judged(made[end.number][end.place]).clone() for end in self.ends]

    @cached_property
    def _sources(self) -> list[FloatGraph]:
        return [source for graph in self.graphs for _, source in lower_stages(graph)[0] if source]


def replays_of(kept: KeptSamples, policy: Policy) -> list[Replay]:
    """Of the commonest shapes. A call that draws random numbers has no result to hold it to."""
    replays = []
    starts = sorted(kept.by_start.values(), key=lambda samples: (-len(samples), [each.rank for each in samples]))
    for start, samples in enumerate(starts[:_MOST_STARTS]):
        by_shape = defaultdict(list)
        for sample in samples:
            by_shape[sample.shape].append(sample)
        commonest = sorted(by_shape.values(), key=_rows, reverse=True)[:_MOST_SHAPES]
        replays += [Replay(start, alike, policy) for alike in _enough(commonest, _rows)]
    return [replay for replay in replays if replay.ends and not any(map(_draws, replay.graphs))]


def verdict_of(replays: list[Replay], settings: Settings, cache: WeightCache) -> Verdict:
    """An output's samples are judged together, since one may have too few values to have a mean."""
    pairs = defaultdict(list)
    for replay in replays:
        results = replay.run(settings, cache)
        if all(stage.trained and not stage.gaps for stage in replay.stages):  # it rounds only as it was trained to
            continue
        for wanted, got in zip(replay.expected, results, strict=True):
            for end, x, y in zip(replay.ends, wanted, got, strict=True):
                pairs[replay.name(end), end, x.shape[1:]].append((x, y))
    verdicts, flipped = [Verdict(1.0, "")], 0.0
    for (name, *_), found in pairs.items():
        expected, actual = (torch.cat(torch.atleast_1d(side)).numpy() for side in zip(*found, strict=True))
        cosine, part = centred_cosine(expected, actual)
        verdicts.append(Verdict(cosine, f"{name}{part}"))
        if (classes := expected.shape[-1]) >= _VOCABULARY and expected.size >= _COUNTABLE_ROWS * classes:
            flipped = max(flipped, float(np.mean(expected.argmax(-1) != actual.argmax(-1))))
    return min(verdicts)._replace(flipped=flipped)


def _rows(samples: Sequence[Sample]) -> int:
    return sum(sample.rows for sample in samples)


def _enough(items: list, rows: Callable[..., int]) -> list:
    return items[: int(np.searchsorted(np.cumsum([*map(rows, items)]), _ENOUGH_ROWS)) + 1]


def _draws(graph: fx.Graph) -> bool:
    return any(is_random(node.target) for node in graph.nodes)
