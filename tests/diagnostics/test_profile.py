"""Profiles by layer, their CSV, and the trace."""

import csv
import json
from itertools import pairwise

import pytest

from tests.planned import HOSTILE_NAMES, planned_cnn, random_executable
from torch_tpu.diagnostics import profile
from torch_tpu.exporters.samples import noise
from torch_tpu.ir.commands import Repeat
from torch_tpu.ir.errors import TpuError


@pytest.mark.parametrize("seed", range(16))
def test_rows_add_up_to_the_planners_figures(seed):
    executable = random_executable(seed, length=14)
    rows = profile.modelled_rows(executable)
    for column in ("cycles", "macs", "ddr_bytes"):
        assert sum(getattr(row, column) for row in rows) == getattr(executable.stats, column)
    assert all(min(row[2:]) >= 0 and row.dma_bytes * 2 >= row.ddr_bytes for row in rows)


def test_runs_merge_and_survive_csv(tmp_path):
    executable = planned_cnn(HOSTILE_NAMES)
    one, three = (profile.profile(executable, noise(executable.graph), runs=runs) for runs in (1, 3))
    assert [row.layer for row in one] == [*HOSTILE_NAMES] and all(row.host_ms > 0 for row in one if row.macs)
    profile.write_csv(tmp_path / "p.csv", three)
    with open(tmp_path / "p.csv", newline="", encoding="utf-8") as file:
        assert [row["layer"] for row in csv.DictReader(file)][1] == "'=1+1"
    for merged, a, b in zip(profile.merge([profile.read_csv(tmp_path / "p.csv"), one]), one, three, strict=True):
        assert merged[:11] == (*a[:10], 4)
        assert merged.host_ms == pytest.approx((a.host_ms + 3 * b.host_ms) / 4, abs=1e-6)
        assert merged.host_max_ms == pytest.approx(max(a.host_ms, b.host_max_ms), abs=1e-6)
    with pytest.raises(TpuError, match="one program"):
        profile.merge([one, profile.modelled_rows(planned_cnn(HOSTILE_NAMES, target="edge"))])


def test_a_bad_csv_gives_its_line(tmp_path):
    profile.write_csv(tmp_path / "p.csv", profile.modelled_rows(planned_cnn()))
    lines = (tmp_path / "p.csv").read_text().split("\n")
    for number, line in ((1, "a,b"), (3, "x,conv,1"), (4, lines[3].replace(",0.0", ",nan")), (5, "Total," + ",1" * 12)):
        (tmp_path / "bad.csv").write_text("\n".join([*lines[: number - 1], line, *lines[number:]]))
        with pytest.raises(TpuError, match=f"line {number}:"):
            profile.read_csv(tmp_path / "bad.csv")


@pytest.mark.parametrize("most_events", [10**6, 1])
def test_the_trace_spans_the_run_and_no_engine_overlaps_itself(tmp_path, monkeypatch, most_events):
    monkeypatch.setattr(profile, "MAX_TRACE_EVENTS", most_events)
    candidates = (random_executable(seed, length=14) for seed in range(99))
    executable = next(e for e in candidates if any(isinstance(c, Repeat) and c.rounds > 1 for c in e.commands))
    profile.write_trace(tmp_path / "t.json", executable)
    events = [event for event in json.loads((tmp_path / "t.json").read_text())["traceEvents"] if event["ph"] == "X"]
    spans = sorted((e["tid"], round(e["ts"] * 1000), round((e["ts"] + e["dur"]) * 1000)) for e in events)
    assert all(a[0] != b[0] or a[2] <= b[1] for a, b in pairwise(spans))
    assert max(end for *_, end in spans) == executable.stats.cycles
    assert any("more rounds" in event["name"] for event in events) == (most_events == 1)
