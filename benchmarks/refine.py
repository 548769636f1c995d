"""What `refine` gains on the ResNets, at int8 and with four-bit weights, and the time and memory that it takes.

python -m benchmarks.refine IMAGE_FOLDER [--models NAME ...] [--precisions int8 w4a8] [--mirror]

Calibration and `refine` see only the folder's `calibration` images, and scores are on `evaluation`. With four-bit
weights the first and last layers stay int8. Each row runs in a new process, so its peak memory is its own.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import timm
import torch

import torch_tpu
from benchmarks.datasets import images, predict, scores
from benchmarks.timing import cpu_name

MODELS = ("timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k")
BATCH = 10


def timed(function, *args):
    """Seconds on the clock, and of the CPU over all threads."""
    wall, cpu = time.perf_counter(), time.process_time()
    function(*args)
    return time.perf_counter() - wall, time.process_time() - cpu


def row(folder, name, precision, mirror):
    model = timm.create_model(f"hf_hub:{name}", pretrained=True).eval()
    ends = (model.pretrained_cfg["first_conv"], model.pretrained_cfg["classifier"])
    options = {"precision": "w4a8", "overrides": dict.fromkeys(ends, "int8")} if precision == "w4a8" else {}
    compiled, calibration = torch.compile(model, backend="tpu", options=options), images(folder, "calibration")[0]
    with torch_tpu.calibrate(compiled) as table:
        predict(compiled, calibration, BATCH)
    plain = torch.compile(model, backend="tpu", options={**options, "calibration": table})
    int8 = torch.compile(model, backend="tpu", options={"calibration": table})
    calibration = torch.cat([calibration, calibration.flip(-1)]) if mirror else calibration
    _, eager_cpu = timed(predict, model, calibration, BATCH)
    seconds, cpu = timed(torch_tpu.refine, compiled, calibration.split(BATCH))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    x, labels = images(folder, "evaluation")
    eager = predict(model, x, BATCH)
    before, after = (scores(predict(each, x, BATCH), eager, labels) for each in (plain, compiled))
    own_bytes, int8_bytes = (torch_tpu.export(each, x[:1]).stats.weight_bytes for each in (compiled, int8))
    changes = (("drop", ".2f"), ("agreement", ".1f"), ("cosine", ".4f"))
    return [
        *(name, precision),
        *(f"{before[key]:{form}} → {after[key]:{form}}" for key, form in changes),
        f"{own_bytes / int8_bytes:.2f}",
        f"{seconds:.0f} s",
        f"{cpu:.0f} s ({cpu / eager_cpu:.0f}×)",
        f"{peak / 1e9:.1f} GB",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--precisions", nargs="+", choices=("int8", "w4a8"), default=("int8", "w4a8"))
    parser.add_argument("--mirror", action="store_true", help="refine on the images' mirror images too")
    arguments = parser.parse_args()
    print(f"{cpu_name()}, {torch.get_num_threads()} threads. Arrows go from before refine to after.\n")
    print(
        "| Model | Precision | Top-1 drop | Agreement % | Centred cosine | Weight bytes / int8's "
        "| Time | CPU time (× eager's on the same images) | Peak memory |\n" + "|---" * 9 + "|"
    )
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in arguments.models:
            for precision in arguments.precisions:
                cells = pool.submit(row, arguments.folder, name, precision, arguments.mirror).result()
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
