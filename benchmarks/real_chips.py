"""TFLite and TOSA files against their runtimes: exactness, Vela's verdict, accuracy, cycles and speed.

python -m benchmarks.real_chips graphs [--count 1000]
python -m benchmarks.real_chips reader [--count 1000]
python -m benchmarks.real_chips networks IMAGES MODELS [--only NAME ...]
python -m benchmarks.real_chips accuracy IMAGES MODELS
python -m benchmarks.real_chips speed MODELS

MODELS is a folder with MLPerf Tiny's files (github.com/mlcommons/tiny): ad01_int8, kws_ref_model, pretrainedResnet,
pretrainedResnet_quant, vww_96_float and vww_96_int8, each with the suffix .tflite. It needs the `bench` extra, and
tosa-tools' `tosa_reference_model` on the PATH.
"""

import argparse
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
from tflite_micro.python.tflite_micro import runtime
from torch.nn import functional

import torch_tpu
from benchmarks import datasets
from benchmarks.timing import cpu_name, interleaved
from tests.harness import calibrated, without_dynamo
from tests.tflite import runtimes
from tests.tflite.files import survives_damage
from tests.tflite.models import random_model

TARGET = "ethos-u55"
VISION = ("mobilenet_v2", "mobilenet_v3_small", "mobilenet_v3_large", "efficientnet_b0")
INT8_FILES = ("ad01_int8", "kws_ref_model", "pretrainedResnet_quant", "vww_96_int8")
FLOAT_FILES = {"pretrainedResnet": ("pretrainedResnet_quant", 255), "vww_96_float": ("vww_96_int8", 1)}  # and white


def table(header, rows):
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()


def compiled_for(model, samples=None, **options):
    compiled = torch.compile(model, backend="tpu", options={"target": TARGET, "fallback": "error", **options})
    if samples is not None:
        with torch_tpu.calibrate(compiled):
            datasets.predict(compiled, samples)
    return compiled


def pictures(folder, split, model, white):
    """The images at the size of a file's input, channels last."""
    x, _ = datasets.images(folder, split, mean=(0, 0, 0), std=(1, 1, 1))
    small = functional.interpolate(x, model.input_shapes[0][1:3], mode="bilinear", antialias=True)
    return ((small * 255).round() * (white / 255)).permute(0, 2, 3, 1).contiguous()


def with_statistics(model, images):
    """Untrained weights, with BatchNorms that fit the images, so that every layer's output varies."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    model.train()(images)
    return model.eval()


def graphs(args, scratch):
    failed = []
    for seed in range(args.first, args.first + args.count):
        model, x, options = random_model(seed)
        try:
            compiled = calibrated(model, x, compiler=without_dynamo, target=TARGET, fallback="error", **options)
            runtimes.assert_files_equal_device(torch_tpu.export(compiled, x), [1.2 * x], scratch)
        except (AssertionError, torch_tpu.TpuError) as error:
            failed.append(seed)
            print(f"seed {seed}: {' '.join(str(error).split())[:200]}", flush=True)
    print(f"{args.count - len(failed)} of {args.count} random models equal TFLite-Micro and TOSA's reference model.")


def reader(args, scratch):
    outcomes, slowest = [], 0.0
    for seed in range(args.first, args.first + args.count):
        start = time.process_time()
        try:
            outcomes.append("ran" if survives_damage(seed) else "refused")
        except Exception as error:  # any but a TpuError is a fault
            outcomes.append("failed")
            print(f"seed {seed}: {error!r:.200}", flush=True)
        slowest = max(slowest, time.process_time() - start)
    print(f"Damaged files: {dict(Counter(outcomes))}. The slowest took {slowest:.1f} s.")


def network(name, args):
    """The compiled model, and inputs to check it on."""
    if name in INT8_FILES or name in FLOAT_FILES:
        model = torch_tpu.from_tflite(args.models / f"{name}.tflite")
        if name in INT8_FILES:
            compiled = compiled_for(model)
            port = torch_tpu.export(compiled, torch.zeros(model.input_shapes[0])).inputs[0]
            return compiled, (torch.randint(256, (3, *port.shape[1:])) - port.zero_point) * port.scale
        images = pictures(args.images, "calibration", model, FLOAT_FILES[name][1])
        return compiled_for(model, images), images[:3]
    images, _ = datasets.images(args.images, "calibration", limit=11)
    if name == "resnet18":
        model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    else:
        model = with_statistics(torchvision.models.get_model(name), images[:10])
    return compiled_for(model, images[:10], precision="int8"), images[10:]


def networks(args, scratch):
    def row(name):
        compiled, inputs = network(name, args)
        program = torch_tpu.export(compiled, inputs[:1])
        for x in inputs.split(1):
            runtimes.assert_files_equal_device(program, [x], scratch)
        tflite, tosa = (runtimes.in_vela(scratch / f"model.{suffix}") for suffix in ("tflite", "tosa"))
        figures = (f"{float(each['sram_memory_used']):,.0f}, {int(each['cycles_total']):,}" for each in (tflite, tosa))
        ratio = program.stats.cycles / int(tflite["cycles_total"])
        return name, "yes", len(tflite["cpu_ops"] + tosa["cpu_ops"]), *figures, f"{ratio:.2f}"

    header = "network", "both equal the device", "CPU ops", "Vela, TFLite: KiB, cycles", "TOSA", "our cycles ÷ Vela's"
    table(header, map(row, args.only or ("resnet18", *VISION, *INT8_FILES, *FLOAT_FILES)))


def accuracy(args, scratch):
    def rows():
        for name, (published, white) in FLOAT_FILES.items():
            model, theirs = (torch_tpu.from_tflite(args.models / f"{each}.tflite") for each in (name, published))
            ours = compiled_for(model, pictures(args.images, "calibration", model, white))
            images = pictures(args.images, "evaluation", model, white)
            truth = datasets.predict(model, images)
            files = (
                torch_tpu.export(ours, images[:1]).to_tflite(scratch / "ours.tflite"),
                args.models / f"{published}.tflite",
            )
            for label, compiled, file in zip(
                (f"{name}, ours", published), (ours, compiled_for(theirs)), files, strict=True
            ):
                y, vela = datasets.predict(compiled, images), runtimes.in_vela(file)
                agreement = 100 * (y.argmax(1) == truth.argmax(1)).double().mean()
                error = (y - truth).square().mean().sqrt()
                yield label, f"{error:.4f}", f"{agreement:.1f}", vela["sram_memory_used"], vela["cycles_total"]

    table(("file", "RMS error of probabilities", "agreement, %", "Vela: KiB", "cycles"), rows())
    if not args.only:
        model, (images, labels) = (
            timm.create_model("resnet18.a1_in1k", pretrained=True).eval(),
            datasets.images(args.images, "evaluation"),
        )
        compiled = compiled_for(model, datasets.images(args.images, "calibration")[0])
        found = datasets.scores(*(datasets.predict(each, images) for each in (compiled, model)), labels)
        print("ResNet-18:", ", ".join(f"{key} {value:.4f}" for key, value in found.items()))


def speed(args, scratch):
    def row(name):
        model = torch_tpu.from_tflite(path := args.models / f"{name}.tflite")
        x = np.random.default_rng(0).random(model.input_shapes[0], np.float32)
        program = torch_tpu.export(compiled_for(model), torch.from_numpy(x))
        micro, (given, _) = runtime.Interpreter.from_file(path, arena_size=2**22), runtimes.file_ports(program, [x])
        times = interleaved(
            {"device": lambda: program(x), "micro": lambda: (micro.set_input(given[0], 0), micro.invoke())}, 2.0
        )
        return name, *(f"{1e3 * seconds:.3f}" for seconds in times.values()), f"{times['micro'] / times['device']:.0f}"

    torch.set_num_threads(1)
    print(f"{cpu_name()}, one thread\n")
    table(("file", "simulator, ms", "TFLite-Micro, ms", "times quicker"), map(row, args.only or INT8_FILES))


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog=datasets.__doc__)
    parts = parser.add_subparsers(required=True)
    for run, folders in (
        (graphs, ()),
        (reader, ()),
        (networks, ("images", "models")),
        (accuracy, ("images", "models")),
        (speed, ("models",)),
    ):
        part = parts.add_parser(run.__name__)
        part.set_defaults(run=run)
        for folder in folders:
            part.add_argument(folder, type=Path)
        if folders:
            part.add_argument("--only", nargs="+")
        else:
            part.add_argument("--count", type=int, default=1000)
            part.add_argument("--first", type=int, default=0, help="the first seed")
    args = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad(), warnings.catch_warnings(action="ignore"):
        args.run(args, Path(scratch))


if __name__ == "__main__":
    main()
