"""Wrote the folder `files`, with release 0.1.0 (commit 5c5e0d5). Those files are never written again.

To pin a later release, check it out and run, with it on the path: python -m tests.release.write_files NEW_FOLDER
"""

import dataclasses
import gzip
import inspect
import json
import os
import pickle
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import brevitas.nn as qnn
import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from typer.testing import CliRunner

import torch_tpu
from tests.release import models, surface
from tests.release.models import IMAGE, IMAGES, SEQUENCE, SEQUENCES
from torch_tpu.cli.main import app

TARGET = """lanes = 4
macs_per_cycle = 64
rounding = "half_even"
precisions = ["int8"]

[memory.psram]
size = "1 MiB"
bytes_per_cycle = 0.5

[memory.sram]
size = "16 KiB"
bytes_per_cycle = 16
"""
NOT_LAYERS = ("is_small", "single", "result_type", "bound")
results = {}


def record(name, outputs):
    results.update({f"{name}.{number}": y.numpy() for number, y in enumerate(tree_leaves(outputs))})


def pickled(name, value):
    Path(f"{name}.pickle.gz").write_bytes(gzip.compress(pickle.dumps(value), mtime=0))


def saved(name, value):
    with gzip.open(f"{name}.pt.gz", "wb") as file:
        torch.save(value, file)


def run(line):
    result = CliRunner().invoke(app, line.split())
    assert result.exit_code == 0, result.output


def calibrated(model, samples, **options):
    compiled = torch.compile(model, backend="tpu", options=options)
    with torch_tpu.calibrate(compiled) as table:
        compiled(samples)
    return compiled, table


def program(name, compiled, x):
    exported = torch_tpu.export(compiled, x)
    exported.save(f"{name}.tpu")
    pickled(name, exported)
    record(name, exported(x))


def write_programs():
    Path("npu.toml").write_text(TARGET)
    pickled("target", dataclasses.replace(torch_tpu.Target.load("npu.toml"), name="mine"))
    program("scan", calibrated(models.filled(models.Recurrent()), SEQUENCES)[0], SEQUENCE)
    block = models.filled(models.Block())
    program("int16", calibrated(block, SEQUENCES, precision="int16", target="mcu")[0], SEQUENCE)
    program("i16_on_int8_target", calibrated(block, SEQUENCES, precision="int8", target="npu.toml")[0], SEQUENCE)


def write_cnn():
    compiled, table = calibrated(models.cnn(), IMAGES)
    program("cnn", compiled, IMAGE)
    table.save("table.json")
    table.save_tpu_mlir("table.txt")
    pickled("table", table)
    pickled("comparison", torch_tpu.compare(compiled, IMAGE))
    pickled("coverage", torch_tpu.explain(compiled, IMAGE))
    refined = torch_tpu.refine(compiled, IMAGES.split(4))
    refined.save("refined.json")
    pickled("refined", refined)
    record("refined", compiled(IMAGE))
    options = {"target": "npu.toml", "calibration": "table.json", "scheme": "symmetric", "overrides": {"6": "int8"}}
    Path("config.json").write_text(json.dumps(options, indent=2) + "\n")
    lines = [f'{key} = "{value}"' for key, value in options.items() if key != "overrides"]
    Path("config.toml").write_text("\n".join([*lines, "", "[overrides]", '"6" = "int8"', ""]))
    saved("compiled", configured := torch.compile(models.cnn(), backend="tpu", options={"config": "config.json"}))
    record("config", configured(IMAGE))


def write_golden():
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/x.npy", IMAGE.numpy())
        run(f"golden cnn.tpu --samples {folder}/x.npy -o golden")


def write_imported():
    with tempfile.TemporaryDirectory() as folder:
        for name, model, x in (("cnn", models.cnn(), IMAGE), ("block", models.filled(models.Block()), SEQUENCE)):
            torch.onnx.export(model, (x,), f"{folder}/model.onnx", dynamo=False, opset_version=18)
            saved(f"onnx_{name}", imported := torch_tpu.from_onnx(f"{folder}/model.onnx"))
            record(f"onnx_{name}", imported(x))
    layers = qnn.QuantConv2d(3, 4, 3, weight_bit_width=4), qnn.QuantReLU(), nn.Flatten(), qnn.QuantLinear(144, 10)
    trained = models.filled(nn.Sequential(qnn.QuantIdentity(return_quant_tensor=True), *layers))
    trained.train()(IMAGES)
    saved("brevitas", converted := torch_tpu.from_brevitas(trained.eval(), IMAGE))
    record("brevitas", converted(IMAGE))


def op_classes():
    ops = import_module("torch_tpu.ir.ops")
    return [value for value in vars(ops).values() if inspect.isclass(value) and "kind" in vars(value)]


def write_pickled_names():
    """What other models' pickles can name: an imported model holds the function or class of each of its layers."""
    onnx, frozen = "torch_tpu.frontend.onnx_import", "torch_tpu.frontend.brevitas_import.frozen"
    held = [entry.run for entry in import_module(f"{onnx}.registry").OPS.values()]
    held += [value for name, value in vars(import_module(f"{onnx}.sizes")).items() if not name.startswith("_")]
    held = [value for value in held if inspect.isfunction(value) and value.__name__ not in NOT_LAYERS]
    held += [value for value in vars(import_module(frozen)).values() if inspect.isclass(value)]
    held += [import_module(f"{onnx}.layers").Choice, import_module("torch_tpu.backend.pipeline").HostOp]
    held += [import_module("torch_tpu.exporters.c_source").Footprint, *op_classes()]
    names = {f"{value.__module__}:{value.__qualname__}" for value in held if value.__module__.startswith("torch_tpu")}
    Path("pickled_names.txt").write_text("".join(f"{name}\n" for name in sorted(names) if "<" not in name))


def write_surface():
    for name, described in (("signatures", surface.signatures()), ("commands", surface.commands())):
        lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in described.items())
        Path(f"{name}.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    with torch.no_grad():
        for write in (write_programs, write_cnn, write_golden, write_imported, write_pickled_names, write_surface):
            write()
    np.savez("results.npz", **results)
