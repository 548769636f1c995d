"""How long a user waits for a first result, and whether a long-lived process grows, each beside a peer.

    python -m benchmarks.waiting IMAGES [--only NAME ...] [--threads N]

IMAGES is the image folder of `datasets.py`. Every figure comes from a new process, whose clock starts after it has
imported torch and made its model. ResNet-50 uses the host's cache of kernels as it is.
The peer is ONNX Runtime where it has the same job, and else `backend="eager"`.
"""

import argparse
import concurrent.futures
import ctypes
import gc
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import psutil
import torch
from torch import nn

from benchmarks import datasets
from benchmarks.timing import cpu_name

CALIBRATION_IMAGES, BATCH = 100, 10
CALLS, MODELS = 10_000, 200
WARM_SHARE = 10  # growth counts from the end of a first tenth, which fills caches


def in_new_process(function, *args):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_threads, torch.get_num_threads(), function, *args).result()


def _with_threads(threads, function, *args):
    torch.set_num_threads(threads)
    with torch.no_grad():
        return function(*args)


def stopwatch():
    """Gives a function that reads it. CPU time, summed over threads, shows whether the host was busy."""
    wall, cpu = time.perf_counter(), time.process_time()
    return lambda: f"{time.perf_counter() - wall:.2f} s (CPU {time.process_time() - cpu:.2f} s)"


def resnet50(images):
    import timm

    x = datasets.images(images, "calibration", limit=CALIBRATION_IMAGES)[0]
    return timm.create_model("resnet50.a1_in1k", pretrained=True).eval(), x.split(BATCH), x[:1]


def small_model(width=16):
    first, second = (nn.Conv2d(channels, width, 3, padding=1) for channels in (3, width))
    layers = first, nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2), second, nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(width, 10)).eval(), torch.randn(1, 3, 32, 32)


def calibrated(model, batches, backend="tpu"):
    compiled = torch.compile(model, backend=backend)
    if backend == "tpu":
        import torch_tpu

        with torch_tpu.calibrate(compiled):
            for batch in batches:
                compiled(batch)
    return compiled


def two_shapes(model, batches, x, elapsed):
    """The time at the end of a call at the calibration's batch size, and at the end of a later one at batch 1."""
    model(batches[0])
    first = elapsed()
    model(x)
    return first, elapsed()


def our_quantising(images, folder):
    import torch_tpu

    (model, batches, x), elapsed = resnet50(images), stopwatch()
    compiled = calibrated(model, batches)
    times = two_shapes(compiled, batches, x, elapsed)
    torch_tpu.export(compiled, x).save(folder / "resnet50.tpu")
    return times


def peer_quantising(images, folder):
    from benchmarks import peer

    (model, batches, x), form, elapsed = resnet50(images), peer.exact_forms()[0], stopwatch()
    quantised = peer.peers(model, [(batch,) for batch in batches], folder, [form])[form]
    return two_shapes(quantised, batches, x, elapsed)


def our_loading(folder):
    import torch_tpu

    x, elapsed = torch.randn(1, 3, 224, 224), stopwatch()
    torch_tpu.load(folder / "resnet50.tpu")(x)
    return elapsed()


def peer_loading(folder):
    from benchmarks import peer

    x, form, elapsed = torch.randn(1, 3, 224, 224), peer.exact_forms()[0], stopwatch()
    peer.Peer(form, folder / f"{form}.onnx")(x)
    return elapsed()


def first_results(backend, cache):
    """The time until the first float result, and until the first int8 one."""
    os.environ["XDG_CACHE_HOME"] = str(cache)
    (model, x), elapsed = small_model(), stopwatch()
    torch.compile(model, backend=backend)(x)
    first = elapsed()
    calibrated(model, [x], backend)(x)
    return first, elapsed()


def growth(step, count):
    """The bytes of resident memory that `count` steps add."""
    sizes = []
    for steps in (count // WARM_SHARE, count):
        for _ in range(steps):
            step()
        gc.collect()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)  # the free space that glibc keeps swings by tens of megabytes
        sizes.append(psutil.Process().memory_info().rss)
    return sizes[1] - sizes[0]


def growth_over_calls(backend):
    model, x = small_model()
    compiled = calibrated(model, [x], backend)
    return growth(lambda: compiled(x), CALLS)


def growth_over_models(backend):
    def compile_and_drop():
        model, x = small_model(width=256)  # 2.4 MB of weights, so that one kept model shows
        calibrated(model, [x], backend)(x)

    return growth(compile_and_drop, MODELS)


def resnet_rows(options, folder):
    ours, theirs = (in_new_process(f, options.images, folder) for f in (our_quantising, peer_quantising))
    job = f"ResNet-50: calibrate on {CALIBRATION_IMAGES} images, compile and run at batch {BATCH}"
    yield job, ours[0], f"{theirs[0]}: ONNX Runtime's export, quantisation and run"
    yield "The same, and then a run at batch 1", ours[1], theirs[1]
    ours, theirs = (in_new_process(f, folder) for f in (our_loading, peer_loading))
    yield "ResNet-50: `load` and first run", ours, f"{theirs}: ONNX Runtime"


def first_rows(options, folder):
    theirs = in_new_process(first_results, "eager", folder / "cache")[0]
    for when in ("no kernel cached", "a later process"):
        first, int8 = in_new_process(first_results, "tpu", folder / "cache")
        yield f"Small CNN, {when}: first result", first, f'{theirs}: `backend="eager"`'
        yield f"Small CNN, {when}: first result, calibration and first int8 result", int8, ""


def memory_rows(options, folder):
    jobs = {f"{CALLS:,} calls": growth_over_calls, f"{MODELS} models compiled and dropped": growth_over_models}
    for job, measure in jobs.items():
        ours, theirs = (in_new_process(measure, backend) / 2**20 for backend in ("tpu", "eager"))
        yield f"Resident memory after {job}", f"{ours:+.1f} MiB", f'{theirs:+.1f} MiB: `backend="eager"`'


PARTS = {"resnet50": resnet_rows, "first": first_rows, "memory": memory_rows}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(f"{cpu_name()}, threads {options.threads}, torch {torch.__version__}\n")
    print("| Job | Ours | Peer |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.only:
            for row in PARTS[name](options, Path(folder)):
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
