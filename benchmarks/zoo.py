"""The model zoo on the device: host ops, similarity to eager in f32 and int8, exactness, and speed.

    python -m benchmarks.zoo FOLDER [--models NAME ...] [--save PROGRAMS]

FOLDER is an image folder, as `benchmarks/datasets.py` describes. Weights are random, with BatchNorm statistics from the
calibration images. Similarity is that of the worst output, on evaluation images, one a call. "Noise" is eager's own
cosine when only its input is rounded to 8 bits: a random network may amplify any noise, where a trained one does not.
"Overshoot" is the largest output on the evaluation images over that on the calibration images: far above 1, int8 clips.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import torch_tpu
from benchmarks import datasets, zoo_models
from benchmarks.timing import cpu_name, interleaved
from torch_tpu.device_sim import reference
from torch_tpu.diagnostics.similarity import similarity

F32_FLOORS, INT8_FLOORS = (0.9999, 0.999), (0.9, 0.5)  # cosine, euclidean
COLUMNS = (
    *("Model", "Host ops", "f32 cosine", "f32 euclidean", "int8 cosine", "int8 euclidean", "Noise cosine"),
    *("Overshoot", "Equals reference", "Eager ms", "f32 / eager", "int8 / eager", "Goal"),
)


def outputs(model, inputs):
    """Each output of the model, over all the inputs."""
    calls = [tree_leaves(model(x)) for x in inputs.split(1)]
    return [torch.cat(parts).numpy() for parts in zip(*calls, strict=True)]


def worst(expected, actual):
    scores = [similarity("", want, got) for want, got in zip(expected, actual, strict=True)]
    return min(score.cosine for score in scores), min(score.euclidean for score in scores)


def timed(compiled, model, x, budget):
    """The compiled model's time as a ratio to eager's, and eager's in seconds."""
    times = interleaved({"device": lambda: compiled(x), "eager": lambda: model(x)}, budget)
    return times["device"] / times["eager"], times["eager"]


def equals_reference(program, x):
    arrays = program._bind((x,), {})[0]
    return all(map(np.array_equal, program._run(arrays), reference.run(program._executable.graph, arrays)))


def measure(name, calibration, evaluation, budget, save):
    """One row of the table."""
    model, calibration = zoo_models.build(name, calibration)
    inputs = zoo_models.as_inputs(name, evaluation)
    x, expected, step = inputs[:1], outputs(model, inputs), (inputs.max() - inputs.min()) / 255
    noise = worst(expected, outputs(model, (inputs / step).round() * step))
    compiled = torch.compile(model, backend="tpu")
    f32, (f32_ratio, _) = worst(expected, outputs(compiled, inputs)), timed(compiled, model, x, budget)
    with torch_tpu.calibrate(compiled):
        seen = outputs(compiled, calibration)
    overshoot = max(np.abs(new).max() / np.abs(old).max() for new, old in zip(expected, seen, strict=True))
    int8, (int8_ratio, eager_seconds) = worst(expected, outputs(compiled, inputs)), timed(compiled, model, x, budget)
    coverage = torch_tpu.explain(compiled, x)
    for op in coverage.host_ops:
        print(f"{name}: {op}")
    exact = not coverage.host_ops and all(equals_reference(program, x) for program in coverage.programs)
    if save and not coverage.host_ops:
        coverage.programs[0].save(save / f"{name}.tpu")
    met = exact and all(score >= floor for score, floor in zip(f32 + int8, F32_FLOORS + INT8_FLOORS, strict=True))
    return (
        *(name, len(coverage.host_ops), f"{f32[0]:.6f}", f"{f32[1]:.5f}", f"{int8[0]:.4f}", f"{int8[1]:.3f}"),
        *(f"{noise[0]:.4f}", f"{overshoot:.1f}", "yes" if exact else "NO", f"{1000 * eager_seconds:.1f}"),
        *(f"{f32_ratio:.2f}", f"{int8_ratio:.2f}", "met" if met else "MISSED"),
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=zoo_models.ZOO, default=list(zoo_models.ZOO), metavar="NAME")
    parser.add_argument("--calibration", type=int, default=100, help="how many images to calibrate on")
    parser.add_argument("--evaluation", type=int, default=8, help="how many images to compare on")
    parser.add_argument("--seconds", type=float, default=1.0, help="how long to time each precision for")
    parser.add_argument("--save", type=Path, help="a folder for the int8 programs, which benchmarks.planning can read")
    options = parser.parse_args()
    calibration = datasets.images(options.folder, "calibration", limit=options.calibration)[0]
    evaluation = datasets.images(options.folder, "evaluation", limit=options.evaluation)[0]
    if options.save:
        options.save.mkdir(parents=True, exist_ok=True)
    print(f"{cpu_name()}, {torch.get_num_threads()} threads\n")
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    missed = 0
    for name in options.models:
        with torch.no_grad():
            row = measure(name, calibration, evaluation, options.seconds, options.save)
        missed += row[-1] != "met"
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    return int(missed > 0)


if __name__ == "__main__":
    raise SystemExit(main())
