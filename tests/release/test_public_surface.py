"""A program written for release 0.1.0 still runs: names, arguments and flags may be added, and none is lost."""

import json
from pathlib import Path

import torch_tpu
from tests.release import surface
from torch_tpu.compiler.options import parse_options

FILES = Path(__file__).with_name("files")
OPTIONS = {
    "target": ["large", "edge", "tiny", "mcu"],
    "precision": ["auto", "int8", "int16", "w4a8", "bf16", "f16", "f32"],
    "overrides": [{"layer4.*": "bf16"}],
    "scheme": ["asymmetric", "symmetric", "power_of_two"],
    "equalise": [True, False],
    "calibration": [FILES / "table.json"],
    "objective": ["cycles", "traffic", "memory"],
    "fallback": ["warn", "error"],
    "engine": ["device", "reference"],
    "config": [FILES / "config.toml"],
    "dump_dir": ["stages"],
}
STATS = "macs cycles roofline_cycles ddr_bytes weight_bytes arena_bytes arena_lower_bound local_peak_bytes groups"


def test_every_name_takes_the_arguments_that_it_took():
    today = surface.signatures()
    for name, released in json.loads((FILES / "signatures.json").read_text()).items():
        assert name in today
        if released is not None:
            positional = [each for each in released if each[1].startswith("POSITIONAL")]
            assert today[name][: len(positional)] == positional, name
            assert all(each in today[name] for each in released), name
            assert all(each in released or each[2] != "required" for each in today[name]), name


def test_every_command_takes_the_flags_that_it_took():
    today = surface.commands()
    for name, released in json.loads((FILES / "commands.json").read_text()).items():
        assert len(today[name]["arguments"]) >= len(released["arguments"]), name
        assert set(today[name]["flags"]) >= set(released["flags"]), name
        assert set(today[name]["required"]) <= set(released["required"]), name


def test_every_option_takes_the_values_that_it_took(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for key, values in OPTIONS.items():
        assert len({repr(parse_options({key: value})) for value in values}) == len(values), key


def test_results_have_the_fields_that_they_had():
    program = torch_tpu.load(FILES / "cnn.tpu")
    assert all(getattr(program.stats, name) > 0 for name in (*STATS.split(), "commands"))
    assert program.inputs[0]._fields == ("name", "shape", "dtype", "scale", "zero_point", "channel_axis")
    first = program.ops[0]
    assert (first.name, first.kind, len(first.multiplier), len(first.rshift)) == ("0", "conv", 4, 4)
