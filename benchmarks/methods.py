"""Every calibration method under every scheme, in int8, and the other precisions beside them.

python -m benchmarks.methods IMAGE_FOLDER [--models NAME ...] [--limit N]

A cell is the centred cosine of the logits and, in brackets, the top-1 drop, on the folder's `evaluation` images. Each
model is calibrated once, on `calibration`; every method then chooses its ranges from those statistics.
"""

import argparse

import timm
import torch

import torch_tpu
from benchmarks.datasets import images, predict, scores
from benchmarks.refine import MODELS
from torch_tpu.quant.calibration.ranges import METHODS
from torch_tpu.quant.scales import SCHEMES

OTHERS = ({}, {"equalise": False}, {"precision": "w4a8"}, {"precision": "int16"}, {"precision": "bf16"})


def report(folder, name, limit):
    model = timm.create_model(f"hf_hub:{name}", pretrained=True).eval()
    normalisation = model.pretrained_cfg["mean"], model.pretrained_cfg["std"]
    x, labels = images(folder, "evaluation", *normalisation, limit)
    eager, observed = predict(model, x), torch.compile(model, backend="tpu")
    with torch_tpu.calibrate(observed) as table:
        predict(observed, images(folder, "calibration", *normalisation)[0])

    def cell(compiled):
        found = scores(predict(compiled, x), eager, labels)
        return f"{found['cosine']:.4f} ({found['drop']:.1f})"

    def with_options(**options):
        return torch.compile(model, backend="tpu", options={"calibration": table, **options})

    print(f"\n{name}, {len(x)} images\n\n| Method | {' | '.join(SCHEMES)} |\n{'|---' * (len(SCHEMES) + 1)}|")
    for method in METHODS:
        options = {"calibration": table.with_method(method), "precision": "int8"}
        cells = (cell(with_options(**options, scheme=scheme)) for scheme in SCHEMES)
        print(f"| `{method}` | {' | '.join(cells)} |", flush=True)
    print("\n| Options | Accuracy | Cycles at batch 1 | Weight bytes |\n|---|---|---|---|")
    for options in OTHERS:
        stats = torch_tpu.export(compiled := with_options(**options), x[:1]).stats
        print(f"| `{options}` | {cell(compiled)} | {stats.cycles:,} | {stats.weight_bytes:,} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--limit", type=int, help="score only the first N evaluation images")
    arguments = parser.parse_args()
    for name in arguments.models:
        report(arguments.folder, name, arguments.limit)


if __name__ == "__main__":
    main()
