"""Each command's result, against the Python API or eager."""

import csv
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import torch_tpu
from tests.exporters.c_build import needs_gcc, run
from tests.harness import assert_near
from tests.importers.onnx_models import node, save

NORMALISED = "--mean 0.5 --std 0.25"


def test_check_counts_as_torch_does(cli, net, x):
    with FlopCounterMode(display=False) as counter:
        net(x[:2])
    facts = cli.json("check net.onnx --input-shape 2x3x8x8")
    weights = sum(layer.weight.numel() for layer in (net.stem, net.body, net.head))
    assert (facts["flops"], facts["fits"], facts["unsupported"]) == (counter.get_total_flops(), True, [])
    assert weights <= facts["weight_bytes"] < 2 * weights


def test_check_lists_every_unsupported_layer(cli):
    refused = cli.json("check nets.py:Sorts --input-shape 1x3x8x8", 1)["unsupported"]
    reasons = " ".join(problem["reason"] for problem in refused)
    assert "cummax" in reasons and "inv" in reasons and all("nets.py:" in p["reason"] and p["remedy"] for p in refused)
    assert "graph break" in cli("check nets.py:Branches --input-shape 1x3x8x8", 1).out
    save(Path(), [node("Det", "x", "a", name="one"), node("Hardmax", "a", name="two")], {"x": (2, 3, 3)})
    refused = cli.json("check model.onnx", 1)["unsupported"]
    assert refused[0]["layer"] == "one" and "det" in refused[0]["reason"]


@pytest.mark.parametrize("memory", ["local", "ddr"])
def test_check_says_what_does_not_fit(cli, memory):
    Path("chip.toml").write_text(f'preset = "tiny"\n[memory.{memory}]\nsize = 64')
    facts = cli.json("check net.onnx --target chip.toml", 1)
    assert not facts["fits"] and memory in facts["misfit"] and facts["macs"] > 0


def test_calibrate_and_compile_write_the_files_that_python_does(cli):
    cli("calibrate nets.py:Net -s x.npy -o own.json")
    assert Path("own.json").read_bytes() == Path("table.json").read_bytes()
    for options in ("--calibration own.json --input-shape 1x3x8x8", "-s x.npy", "--calibrate-on x.npy"):
        cli(f"compile nets.py:Net {options} -o own.tpu")
        assert Path("own.tpu").read_bytes() == Path("net.tpu").read_bytes()


def test_a_refined_table_lowers_the_error(cli, net, x):
    errors = []
    for option in ("", "--refine"):
        cli(f"calibrate nets.py:Net -s x.npy --precision w4a8 {option} -o own.json")
        cli("run nets.py:Net -s x.npy --precision w4a8 --calibration own.json -o y.npz")
        errors.append((torch.from_numpy(np.load("y.npz")["output"]) - net(x)).norm())
    assert errors[1] < errors[0]


def test_options_reach_the_program(cli):
    cli("compile nets.py:Net -s x.npy --target tiny --override head=bf16 --scheme symmetric --keep-all -o own.tpu")
    program = torch_tpu.load("own.tpu")
    assert program.target.name == "tiny" and program._executable.keep_all and program.inputs[0].zero_point == 128
    assert {op.name: op.weight.dtype.value for op in program.ops if op.kind == "conv"}["head"] == "bf16"
    assert cli.json("compile nets.py:Sorts -s x.npy --cut-at stem -o own.tpu")["outputs"][0]["shape"] == [1, 8, 6, 6]


def test_run_gives_every_samples_outputs(cli, on_device):
    cli(f"run net.tpu -s images {NORMALISED} -o y.npz")
    assert_near(torch.from_numpy(np.load("y.npz")["output"]), on_device, 0.01)
    cli("run nets.py:Net --calibration table.json --input-shape 5x3x8x8 -s x.npy -o y.npz")
    np.testing.assert_array_equal(np.load("y.npz")["output"], on_device)
    Path("names.txt").write_text("\n".join("abcdefghij"))
    top = cli.json("run net.tpu -s x.npy --top 2 --classes names.txt")["top"]
    assert [row["name"] for row in top] == ["abcdefghij"[n] for n in on_device.topk(2).indices.ravel()]


@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
def test_a_camera_program_takes_the_pixels_themselves(cli, net, x, layout):
    facts = cli.json(f"compile net.onnx -s images {NORMALISED} --pixel-input {layout} --integer-outputs -o own.tpu")
    cli("run own.tpu -s images -o y.npz")
    (port,), (y,) = facts["outputs"], np.load("y.npz").values()
    assert facts["inputs"][0]["dtype"] == "uint8" and y.dtype.kind in "iu"
    assert_near(torch.from_numpy((y.astype(int) - port["zero_point"]) * port["scale"]).float(), net(x).detach(), 0.05)


def test_inspect_prints_each_stage(cli):
    traced, folded = (cli(f"inspect nets.py:Net -s x.npy --stage {stage}").out for stage in ("traced", "folded"))
    assert "batch_norm" in traced and "batch_norm" not in folded and "stem" in folded
    program = torch_tpu.load("net.tpu")
    assert cli("inspect net.tpu --stage ops").out.strip() == str(program).strip()
    assert cli("inspect net.tpu --stage plan").out.count("\ngroup ") == program.stats.groups
    assert len(cli.json("inspect net.tpu --stage commands")["lines"]) >= program.stats.commands
    assert cli.json("inspect net.tpu")["stats"]["cycles"] == program.stats.cycles
    entries = cli.json("inspect net.tpu --stage neuron-map")["entries"]
    assert [entry["layer"] for entry in entries if entry["role"] == "filter+bias"] == ["stem", "body", "head"]


def test_bench_summarises_the_clock(cli, monkeypatch):
    ticks = iter([0, 0.001, 1, 1.002, 2, 2.006])
    monkeypatch.setattr("torch_tpu.cli.commands.bench.perf_counter", lambda: next(ticks))
    facts = cli.json("bench net.tpu --repeats 3")
    expected = {"mean": 3, "median": 2, "min": 1, "max": 6, "deviation": 7**0.5}
    assert facts["milliseconds"] == {"device": pytest.approx(expected)} and facts["peak_host_bytes"] > 2**20
    assert facts["cycles"] == torch_tpu.load("net.tpu").stats.cycles


def test_bench_times_eager_beside_a_model(cli):
    assert list(cli.json("bench net.onnx --precision f32 --repeats 1")["milliseconds"]) == ["device", "eager"]


def test_profiles_add_up_and_merge(cli):
    cli("profile net.tpu --runs 2 -o a.csv --trace trace.json")
    cli("profile net.tpu a.csv --runs 3 -o b.CSV")
    with open("b.CSV", newline="") as file:
        rows, stats = list(csv.DictReader(file)), torch_tpu.load("net.tpu").stats
    assert [sum(int(row[key]) for row in rows) for key in ("macs", "cycles")] == [stats.macs, stats.cycles]
    assert {row["runs"] for row in cli.json("profile a.csv b.CSV")["layers"]} == {7}
    events = [event for event in json.loads(Path("trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert len(events) == stats.commands


def test_a_report_holds_what_its_source_can_give(cli):
    for source, parts in {
        "net.onnx -s x.npy": (True, True),
        "net.tpu --calibration table.json": (False, True),
        "net.tpu": (False, False),
    }.items():
        cli(f"report {source} -o page.html")
        page = Path("page.html").read_text(encoding="utf-8")
        assert ('id="errors"' in page, 'id="histograms"' in page) == parts


@needs_gcc
def test_exports_agree_with_the_program(cli, x, on_device):
    assert cli.json("export net.tpu -s x.npy --index 3 --c c --onnx q.onnx")["c"]["flash_bytes"] > 0
    assert "PASSED" in run("make", "test", "CFLAGS=-O0", cwd="c").stdout
    (y,) = onnxruntime.InferenceSession("q.onnx").run(None, {"x": x[:1].numpy()})
    assert_near(torch.from_numpy(y), on_device[:1], 0.02)


def test_tables_convert_and_merge(cli, on_device):
    cli("table table.json --tpu-mlir -o table.txt")
    lines = [line.split() for line in Path("table.txt").read_text().splitlines() if line and line[0] != "#"]
    ranges = cli.json("table table.json")["ranges"]
    assert len(lines) == len(ranges) and {len(line) for line in lines} == {4}
    cli("run nets.py:Net --calibration table.txt -s x.npy -o y.npz")
    assert_near(torch.from_numpy(np.load("y.npz")["output"]), on_device, 0.05)
    for name, rows in (("a", slice(5)), ("b", slice(5, None))):
        np.save(name, np.load("x.npy")[rows])
        cli(f"calibrate nets.py:Net -s {name}.npy -o {name}.json")
    assert cli.json("table a.json b.json")["ranges"] == ranges


@pytest.mark.parametrize("name", ["best.json", "best.toml"])
def test_tune_writes_a_config_that_compile_and_python_accept(cli, net, x, name):
    Path("out").mkdir()
    facts = cli.json(f"tune nets.py:Net -s x.npy --method minmax,mse --target tiny -o out/{name}")
    trials = facts["trials"]
    assert len(trials) == 4 and facts["best"] == max(trials, key=lambda trial: trial["sqnr_db"])
    Path("out").rename("moved")
    cli(f"run nets.py:Net --config moved/{name} -s x.npy -o y.npz")
    compiled = torch.compile(net, backend="tpu", options={"config": f"moved/{name}"})
    y, exact = torch.from_numpy(np.load("y.npz")["output"]), net(x).detach()
    assert torch.equal(compiled(x), y) and torch_tpu.export(compiled, x).target.name == "tiny"
    assert 20 * (exact.norm() / (y - exact).norm()).log10() == pytest.approx(facts["best"]["sqnr_db"], abs=0.01)


def test_tune_mixes_precisions_to_reach_a_goal(cli):
    np.save("rows.npy", np.random.default_rng(0).standard_normal((16, 8)))
    source = "nets.py:fragile -s rows.npy --input-shape 16x8 --fidelity none"
    facts = cli.json(f"tune {source} --method minmax --scheme asymmetric --min-cosine 0.999 -o best.json")
    assert facts["trials"][0]["cosine"] < 0.999 <= facts["best"]["cosine"] and facts["best"]["overrides"]
    cli(f"compare {source} --config best.json --min-cosine 0.999")
    Path("chip.toml").write_text('preset = "tiny"\nprecisions = ["int8"]')
    assert cli.json(f"tune {source} --method minmax --target chip.toml -o best.json", 1)["failure"]
