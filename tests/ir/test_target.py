"""Targets: presets, validation and TOML files."""

import dataclasses
import math

import pytest

from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.target import KIB, MIB, Memory, Target, parse_size, resolve_target

EDGE = Target.preset("edge")
WHOLE = """\
name = "npu"
lanes = 16
macs_per_cycle = 512
rounding = "half_even"
precisions = ["int8"]

[memory.flash]
size = "16 MiB"
bytes_per_cycle = 0.5

[memory.sram]
size = 65536
bytes_per_cycle = 8
"""


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "chip.toml").write_bytes(text.encode(encoding))
    return Target.load(tmp_path / "chip.toml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    memories = (Memory("flash", 16 * MIB, 0.5), Memory("sram", 64 * KIB, 8))
    expected = Target("npu", memories, 16, 512, rounding="half_even", precisions=("int8",))
    assert load(tmp_path, WHOLE.replace("\n", "\r\n\r\n").replace(" = ", "\t=\t"), encoding) == expected


def test_a_file_changes_only_what_it_names_in_a_preset(tmp_path):
    target = load(tmp_path, 'preset = "edge"\nlocal_memory = "48 KiB"\n[memory.ddr]\nbytes_per_cycle = 2')
    memories = (Memory("ddr", EDGE.memories[0].size, 2), Memory("local", 48 * KIB, EDGE.local.bytes_per_cycle))
    assert target == dataclasses.replace(EDGE, name="chip", memories=memories)
    assert EDGE.with_local_memory("48k").local == target.local


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (WHOLE.replace("lanes", "lane"), "line 2: .*Did you mean 'lanes'"),
        (WHOLE.replace("512", "-1"), "line 3: macs_per_cycle"),
        (WHOLE.replace("half_even", "half-even"), "line 4: .*Did you mean 'half_even'"),
        (WHOLE.replace('["int8"]', '"int8"'), "line 5: precisions"),
        (WHOLE.replace("16 MiB", "16 MB"), 'line 8: .*"16 MiB"'),
        (WHOLE.replace("65536", "0"), "line 12: size"),
        (WHOLE.replace("= 8", "= nan"), "line 13: bytes_per_cycle"),
        (WHOLE.replace("size = 65536", ""), "line 11: Nothing sets size"),
        (WHOLE + "command_cycles = 3", "line 14: .*above the first table"),
        (WHOLE.replace("= 512", "512"), "line 3"),
        ('\npreset = "egde"', "line 2: .*Did you mean 'edge'"),
        ('preset = "edge"\n\n[memory.locl]\nsize = 1', "line 3: .*Did you mean 'local'"),
        ('preset = "edge"\nlocal_memory = "lots"', "line 2: "),
        ('preset = "edge"\nlocal_memory = 64\nmemory.local.size = 32', "line 2: .*Keep one"),
        ('preset = "edge"\n[[memory]]\nsize = 1', "line 2: .*table of its own"),
        ("", "Nothing sets lanes"),
        ("lanes = " + "[" * 5000, "not valid TOML"),
        ("lanes = " + "9" * 5000, "not valid TOML"),
        ("#" * 100_000, "over the limit"),
    ],
    ids=lambda value: value[-20:],
)
def test_an_error_gives_its_line(tmp_path, text, message):
    with pytest.raises(TpuError, match=message):
        load(tmp_path, text)


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(Target)])
@pytest.mark.parametrize("value", [None, -1, 1.5, True, "", "a\nb", (), (1,), math.inf, 2**70])
def test_every_field_is_validated(field, value):
    with pytest.raises(TpuError):
        dataclasses.replace(Target.preset("ethos-u55"), **{field: "" if (field, value) == ("ops", None) else value})


def test_tflite_arithmetic_has_no_floats_and_may_list_its_operators(tmp_path):
    target = load(tmp_path, 'preset = "edge"\narithmetic = "tflite"\nops = ["ADD"]')
    assert (target.precisions, target.ops) == (("int8", "int16", "w4a8"), ("ADD",))
    for text, message in (
        ('ops = ["ADD"]', 'line 2: .*Set arithmetic = "tflite"'),
        ('arithmetic = "tflite"\nops = ["CONV2D"]', "line 3: .*is no operator"),
        ('arithmetic = "tflite"\nprecisions = ["f32"]', "line 3: .*no floats"),
    ):
        with pytest.raises(TpuError, match=message):
            load(tmp_path, f'preset = "edge"\n{text}')


def test_one_memory_makes_a_target_that_runs_in_place(tmp_path):
    assert load(tmp_path, 'lanes = 1\nmacs_per_cycle = 1\n[memory.sram]\nsize = "64k"\nbytes_per_cycle = 4').in_place
    small = load(tmp_path, 'preset = "cortex-m4"\nlocal_memory = "32 KiB"')
    assert small.in_place and small.local.size == 32 * KIB and not EDGE.in_place


def test_sizes():
    assert [parse_size(size) for size in ("1.5 MiB", " 256k ", "7 B", "12", 12)] == [1572864, 262144, 7, 12, 12]
    for size in ("0.3 KiB", "-1", "1e3", "65 GiB", 1.0):
        with pytest.raises(TpuError):
            parse_size(size)


def test_a_target_is_named_by_preset_path_or_object(tmp_path):
    expected = load(tmp_path, WHOLE)
    assert resolve_target(str(tmp_path / "chip.toml")) == resolve_target(expected) == expected
    assert resolve_target("edge") is EDGE
    for value, message in (("tinny", "Did you mean 'tiny'"), ("none.toml", "Cannot read"), (3, "is no target")):
        with pytest.raises(TpuError, match=message):
            resolve_target(value)
