"""Pretrained ResNets in int8 with default options: coverage, exactness, accuracy, speed and waiting.

python -m benchmarks.resnets IMAGES [--models resnet18 resnet50] [--cache FOLDER]
"""

import argparse
import tempfile
import time
from pathlib import Path

import timm
import torch

import torch_tpu
from benchmarks import datasets, peer
from benchmarks.timing import cpu_name, interleaved

PRESETS = ("large", "edge", "tiny")


def seconds(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def measure(name, calibration, evaluation, labels, cache):
    model = timm.create_model(f"{name}.a1_in1k", pretrained=True).eval()
    one = evaluation[:1]

    def build():
        compiled = torch.compile(model, backend="tpu")
        with torch_tpu.calibrate(compiled) as table:
            datasets.predict(compiled, calibration)
        compiled(one)
        return compiled, table

    build()  # fills the cache of kernels
    eager_seconds, _ = seconds(lambda: datasets.predict(model, calibration))
    build_seconds, (compiled, table) = seconds(build)
    presets = (torch.compile(model, backend="tpu", options={"target": t, "calibration": table}) for t in PRESETS)
    exact = all(torch_tpu.compare(on_preset, one).bit_exact for on_preset in presets)
    rival = peer.fastest(model, [(x,) for x in calibration.split(10)], cache / name, (one,))
    eager = datasets.predict(model, evaluation)
    ours, theirs = (datasets.scores(datasets.predict(run, evaluation), eager, labels) for run in (compiled, rival))
    times = interleaved({"device": lambda: compiled(one), "eager": lambda: model(one), "peer": lambda: rival(one)})
    both = lambda key, digits: f"{ours[key]:.{digits}f} ({theirs[key]:.{digits}f})"  # noqa: E731
    return {
        "ops on the host": len(torch_tpu.explain(compiled, one).host_ops),
        f"device equals reference on {', '.join(PRESETS)}": "yes" if exact else "NO",
        "top-1, % (ONNX Runtime)": both("top1", 2),
        "top-1 drop, points": both("drop", 2),
        "agreement, %": both("agreement", 1),
        "centred cosine": both("cosine", 4),
        "time at batch 1 ÷ eager f32": f"{times['device'] / times['eager']:.2f}",
        "time at batch 1 ÷ ONNX Runtime": f"{times['device'] / times['peer']:.2f} ({rival.form})",
        "calibrate and compile (eager on those images)": f"{build_seconds:.1f} s ({eager_seconds:.1f} s)",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog=datasets.__doc__)
    parser.add_argument("images")
    parser.add_argument("--models", nargs="+", default=["resnet18", "resnet50"])
    parser.add_argument("--cache", type=Path, help="keeps ONNX Runtime's files between runs")
    args = parser.parse_args()
    calibration, _ = datasets.images(args.images, "calibration")
    evaluation, labels = datasets.images(args.images, "evaluation")
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        columns = [measure(name, calibration, evaluation, labels, args.cache or Path(scratch)) for name in args.models]
    print(f"{cpu_name()}, {torch.get_num_threads()} threads\n")
    print(f"| | {' | '.join(args.models)} |\n|---|{'---|' * len(columns)}")
    for row in columns[0]:
        print(f"| {row} | {' | '.join(str(column[row]) for column in columns)} |")


if __name__ == "__main__":
    main()
