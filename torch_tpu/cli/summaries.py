"""A program's facts, as the commands that make or read one show them."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch_tpu.cli import output
from torch_tpu.ir.formats.text import name_text, shape_text, size_text
from torch_tpu.program import PortInfo, Program, executable_of


def program_data(program: Program) -> dict[str, Any]:
    return {
        "target": program.target.name,
        "inputs": program.inputs,
        "outputs": program.outputs,
        "states": program.states,
        "ops": dict(Counter(op.kind for op in program.ops)),
        "memories": memories([program]),
        "stats": dataclasses.asdict(program.stats),
    }


def program_text(program: Program) -> str:
    stats = program.stats
    facts = {
        "target": program.target.name,
        "inputs": ", ".join(map(_port_text, program.inputs)),
        "outputs": ", ".join(map(_port_text, program.outputs)),
        **({"states": ", ".join(map(_port_text, program.states))} if program.states else {}),
        "ops": f"{len(program.ops):,} in {stats.groups:,} layer groups, {stats.commands:,} commands",
        "MACs": stats.macs,
        "modelled cycles": f"{stats.cycles:,} (roofline {stats.roofline_cycles:,})",
        "weights": size_text(stats.weight_bytes),
        "arena": size_text(stats.arena_bytes),
        "DDR traffic": size_text(stats.ddr_bytes),
        "memory": memories_text(memories([program])),
    }
    return output.pairs(facts)


def memories(programs: Sequence[Program]) -> list[dict[str, Any]]:
    """The most that any of the programs uses of each memory."""
    used = zip(*(executable_of(program).memory_bytes for program in programs), strict=True)
    chip = programs[0].target.memories if programs else ()
    return [{"name": m.name, "used": max(n), "size": m.size} for m, n in zip(chip, used, strict=True)]


def memories_text(rows: Sequence[dict[str, Any]]) -> str:
    return ", ".join(f"{row['name']} {size_text(row['used'])} of {size_text(row['size'])}" for row in rows)


def _port_text(port: PortInfo) -> str:
    text = f"{name_text(port.name)} {port.dtype}[{shape_text(port.shape)}]"
    if "float" in port.dtype or (port.scale, port.zero_point) == (1, 0):
        return text
    scale = "a scale for each channel" if isinstance(port.scale, tuple) else f"scale {port.scale:.6g}"
    return f"{text} ({scale}, zero point {port.zero_point})"
