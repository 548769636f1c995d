"""Default options on trained networks that plain int8 hurts, scored on samples that calibration did not see.

    python -m benchmarks.trained IMAGES SENTENCES [--models magika ...] [--limit N] [--options JSON]

Three models come from `pip install --no-deps magika==1.0.3 rapidocr-onnxruntime==1.4.4`, and the others are
downloaded. The speech model needs espeak-ng, and the text is drawn in DejaVu Sans.
"""

import argparse
import json
import warnings

import torch

import torch_tpu
from benchmarks import datasets
from benchmarks.trained_models import CASES


def narrow_share(programs):
    """The share of the multiply-accumulates against weights that are 8 × 8 bits."""
    narrow = total = 0
    for program in programs:
        for outer in program._executable.graph.ops:
            steps, ops = (outer.steps, outer.body.ops) if outer.kind == "scan" else (1, [outer])
            for op in (op for op in ops if op.kind == "conv"):
                total += steps * op.macs
                narrow += steps * op.macs * (op.inputs[0].dtype.itemsize == op.weight.dtype.itemsize == 1)
    return narrow / total


def results(case, model):
    return [case.read(batch, model(**batch)) for batch in case.evaluation]


def row(case, options):
    compiled, batch = torch.compile(case.model.eval(), backend="tpu", options=options), case.evaluation[0]
    with warnings.catch_warnings(record=True, action="always") as said:
        with torch_tpu.calibrate(compiled) as table:
            for each in case.calibration:
                compiled(**each)
        score = case.judge(results(case, compiled), results(case, case.model))
    programs = torch_tpu.explain(compiled, **batch).programs
    wide = torch.compile(case.model, backend="tpu", options={**options, "precision": "int16", "calibration": table})
    cycles = [sum(p.stats.cycles for p in each) for each in (programs, torch_tpu.explain(wide, **batch).programs)]
    ours = sum(str(each.message).startswith("torch_tpu") for each in said)
    return score, f"{narrow_share(programs):.0%}", f"{cycles[0] / cycles[1]:.2f}", len(table._contents.widenings), ours


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog=datasets.__doc__)
    parser.add_argument("images")
    parser.add_argument("sentences")
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--limit", type=int, default=300, help="evaluation samples; dear models take a share of it")
    parser.add_argument("--seed", type=int, default=0, help="for the choice of files and the rendering of text")
    parser.add_argument("--options", type=json.loads, default={}, help='such as {"fidelity": null}')
    args = parser.parse_args()
    print("| Model | Against float | 8 × 8 | Cycles ÷ int16's | Widened | Warnings |\n|---|---|---|---|---|---|")
    with torch.no_grad():
        for name in args.models:
            print("", name, *row(CASES[name](args), args.options), "", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
