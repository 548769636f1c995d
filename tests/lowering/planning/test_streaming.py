"""Weights that load far ahead of their layers."""

import pytest

from tests.graph_maker import GraphMaker
from tests.lowering.planning.checks import EDGE, MCU, checked_plan
from torch_tpu.lowering.planning import pipeline, plan


def computing_then_loading():
    """Its first layers leave the DMA engine idle, and its last ones are all weights."""
    maker = GraphMaker()
    x = maker.input((1, 16, 16, 32))
    for _ in range(4):
        x = maker.conv(x, 32, (3, 3))
    x = maker.reduce(x, "sum", (1, 2))
    for channels in (256, 320, 250):
        x = maker.conv(x, channels)
    return maker.finish([x])


@pytest.mark.parametrize(("target", "gain"), [(EDGE.with_local_memory("128 KiB"), 0.95), (MCU, 1)])
def test_streaming_saves_cycles_and_moves_no_more_bytes(monkeypatch, target, gain):
    graph = computing_then_loading()
    streamed = checked_plan(graph, target).stats
    monkeypatch.setattr(pipeline, "STALLING", 99)
    plain = plan(graph, target).stats
    assert streamed.cycles <= gain * plain.cycles and streamed.ddr_bytes == plain.ddr_bytes
