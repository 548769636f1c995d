"""Writes docs/ops.md from the lowering rules, the formulas and the decompositions."""

import inspect
from collections import defaultdict
from pathlib import Path

from torch_tpu.frontend.decompositions import DECOMPOSITIONS
from torch_tpu.fx_ir.formulas import FORMULAS
from torch_tpu.fx_ir.graph import aten, op_name
from torch_tpu.fx_passes.fuse_activations import CLAMPS
from torch_tpu.lowering.rules import RULES, find_rule

PAGE = Path(__file__).parents[2] / "docs" / "ops.md"

_OPENING = """\
# Supported ops

Generated from the lowering rules by `python -m tests.lowering.ops_page`.

These run on the device in every precision. Names are ATen's, which `torch` and `torch.nn` reduce to: `nn.Conv2d` is
`convolution`, and `F.interpolate` one of the `upsample` ops. In-place and `out=` forms, and any op that PyTorch itself
spells with these, such as `einsum` or `chunk`, count too. Any op at all may be applied to constants.

Another op, or one with an argument that its rule does not read, [runs on the host](pytorch.md#ops-on-the-host).
`torch_tpu.explain` lists those of your model. Tensors on the device have up to 8 axes, and are float32, float16,
bfloat16, boolean, or integers of magnitude up to 2²⁹.
"""
_FUNCTIONS = """\
A run of these and arithmetic with numbers on one tensor becomes one formula in float, and one lookup table in integers.
So hard swish costs the same whether it is one op or spelt out. A ReLU or clamp joins the op before it for free.
"""


def _listed(ops):
    return ", ".join(
        f"`{name}`" for name in sorted({op_name(op).lower() for op in ops}, key=lambda n: (n.strip("_"), n))
    )


def _note(function):
    return " ".join((function.__doc__ or "").split()) if inspect.isfunction(function) else ""


def _table(rows):
    """One row for the ops that share a note."""
    by_note = defaultdict(list)
    for op, function in rows:
        by_note[_note(function)].append(op)
    lines = (f"| {_listed(ops)} | {note} |\n" for note, ops in by_note.items())
    return "".join(["| Op | Notes |\n|---|---|\n", *lines])


def text():
    by_module = defaultdict(list)
    for op, rule in RULES.items():
        if rule.function.__module__.startswith("torch_tpu.lowering"):  # an importer's own op is no user's to call
            by_module[inspect.getmodule(rule.function)].append((op, rule.function))
    parts = [_OPENING]
    for module in sorted(by_module, key=lambda module: module.__name__):
        title = module.__name__.rpartition(".")[2].replace("_", " ").capitalize()
        parts += [f"## {title}\n", _table(by_module[module])]
    functions = {*FORMULAS, *CLAMPS, aten.neg} - {getattr(op, "overloadpacket", op) for op in RULES}
    parts += ["## Functions of one tensor\n", _FUNCTIONS, f"{_listed(functions)}\n"]
    spelt_out = [(op, function) for op, function in DECOMPOSITIONS.items() if _note(function) or not find_rule(op)]
    parts += ["## Spelt with the ops above\n", _table(spelt_out)]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(text(), encoding="utf-8")
