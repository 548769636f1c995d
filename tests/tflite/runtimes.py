"""Runs files in TFLite-Micro, LiteRT's reference kernels, TOSA's reference model and Vela."""

import csv
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from tflite_micro.python.tflite_micro import runtime

from torch_tpu.device_sim import reference
from torch_tpu.ir.tflite.grids import file_values
from torch_tpu.ir.tflite.schema import enum_names
from torch_tpu.program import executable_of

TOSA_MODEL = shutil.which("tosa_reference_model")
VELA_OPTIONS = (
    *("--config", "Arm/vela.ini", "--accelerator-config", "ethos-u55-128"),
    *("--system-config", "Ethos_U55_High_End_Embedded", "--memory-mode", "Shared_Sram"),
)


def unpacked(content):
    return schema.ModelT.InitFromPackedBuf(content, 0)


def operators_in(content):
    model, names = unpacked(content), enum_names(schema.BuiltinOperator)
    codes = [max(code.builtinCode, code.deprecatedBuiltinCode) for code in model.operatorCodes]
    return [names[codes[op.opcodeIndex]] for op in model.subgraphs[0].operators]


def in_micro(content, inputs, arena=0):
    """SPACE_TO_BATCH_ND pads with a value that it never sets. An arena this large is mapped anew, so it holds zeros."""
    interpreter = runtime.Interpreter.from_bytes(content, arena_size=max(arena, 2**26))
    for index, x in enumerate(inputs):
        interpreter.set_input(np.ascontiguousarray(x), index)
    interpreter.invoke()
    return [interpreter.get_output(index).copy() for index in range(len(unpacked(content).subgraphs[0].outputs))]


def in_litert(content, inputs):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    interpreter.allocate_tensors()
    for port, x in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(port["index"], x)
    interpreter.invoke()
    return [interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()]


def in_tosa(path, graph, inputs):
    with tempfile.TemporaryDirectory() as folder:
        given, results = (
            [f"{folder}/{side}{n}.npy" for n in range(len(ports))]
            for side, ports in (("in", inputs), ("out", graph.outputs))
        )
        for file, x in zip(given, inputs, strict=True):
            np.save(file, np.ascontiguousarray(x))
        names = [",".join(port.name for port in ports) for ports in (graph.inputs, graph.outputs)]
        command = [
            TOSA_MODEL,
            "--tosa_file",
            path,
            "--tosa_level",
            "EIGHTK",
            "--ifm_name",
            names[0],
            "--ofm_name",
            names[1],
        ]
        done = subprocess.run(
            [*command, "--ifm_file", ",".join(given), "--ofm_file", ",".join(results)], capture_output=True, text=True
        )
        assert done.returncode == 0 and all(map(os.path.exists, results)), done.stdout + done.stderr
        return [np.load(file) for file in results]


def in_vela(path):
    """Vela's summary, with the number of operators that it left to the CPU."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "ethosu.vela", str(path), *VELA_OPTIONS, "--output-dir", folder]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        (summary,) = csv.DictReader(next(Path(folder).glob("*summary*.csv")).read_text().splitlines())
        compiled = [operators_in(file.read_bytes()) for file in Path(folder).glob("*.tflite")]
        return summary | {"cpu_ops": [kind for kinds in compiled for kind in kinds if kind != "CUSTOM"]}


def file_ports(program, arrays):
    """The integers that a file takes for these inputs, and those that the device gives. States start afresh."""
    from dataclasses import replace

    from torch_tpu.device_sim.device import Device

    executable = executable_of(program)
    graph = executable.graph
    arrays = [*arrays, *(state.value_at(port) for state, port, _ in graph.state_ports)]
    results = Device(replace(executable, graph=replace(graph, states=()))).run(arrays)
    sides = (graph.inputs, arrays), (graph.outputs, results)
    return [[_as_in_files(port, x) for port, x in zip(*side, strict=True)] for side in sides]


def _as_in_files(port, x):
    return file_values(reference.upload(port, x), port.tensor.type)


def assert_files_equal_device(program, inputs, folder, formats=("tflite", "tosa")):
    given, expected = file_ports(program, [x.numpy() for x in inputs])
    found = {}
    if "tflite" in formats:
        content = program.to_tflite(folder / "model.tflite").read_bytes()
        arena = 4 * sum(op.output.nbytes for op in program.ops) + len(content) + 2**20
        found["TFLite-Micro"] = in_micro(content, given, arena)
    if "tosa" in formats:
        found["TOSA"] = in_tosa(program.to_tosa(folder / "model.tosa"), executable_of(program).graph, given)
    for name, results in found.items():
        for got, want in zip(results, expected, strict=True):
            assert got.shape == want.shape, name
            np.testing.assert_array_equal(got, want, name)
