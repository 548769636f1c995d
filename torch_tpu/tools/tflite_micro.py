"""Runs a .tflite file in TFLite-Micro, and holds each of its tensors to the program's of the same name."""

import importlib.util
import io
import math
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from torch_tpu.device_sim import reference
from torch_tpu.diagnostics.similarity import Similarity, similarity
from torch_tpu.importers.tflite.graph import Operand
from torch_tpu.importers.tflite.reading import read_graph
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.graph import Graph
from torch_tpu.ir.tensors import Tensor
from torch_tpu.ir.tflite.grids import nominal_scale

_CHILD = Path(__file__).with_name("tflite_micro_child.py")
_ABORTS = "it aborted, as its softmax does on 512 or more values that are nearly equal. Try another sample"
_SPARE_ARENA = 2**20
_ARENA_BYTES = 8  # for each element of each tensor, which leaves room for the kernels' scratch


def is_installed() -> bool:
    return all(importlib.util.find_spec(name) for name in ("tflite_micro", "ai_edge_litert"))


def micro_layers(content: bytes, name: str, graph: Graph, arrays: Sequence[np.ndarray]) -> Iterator[Similarity]:
    """The inputs, each layer that computes, and the outputs, in running order. `arrays` are for `graph.inputs`."""
    stream = io.BytesIO(content)
    stream.name = name
    file = read_graph(stream)
    theirs, ours = ([x.shape for x in side] for side in (file.inputs, (port.tensor for port in graph.inputs)))
    if theirs != ours or len(file.outputs) != len(graph.outputs) or not all(x.is_quantised for x in file.inputs):
        raise TpuError(
            f"{name} has other ports than the program, which takes {', '.join(str(list(shape)) for shape in ours)} "
            "in integers. Export it from this model with the same options, and without --cut-at."
        )
    stored: dict[Tensor, np.ndarray] = {}
    reference.run(graph, arrays, stored.__setitem__)
    given = [_for_file(stored[port.tensor], port.tensor, x) for port, x in zip(graph.inputs, file.inputs, strict=True)]
    operands = [*file.inputs, *(y for op in file.operators for y in op.outputs)]
    found = _run(content, name, given, operands)
    by_name = {y.name.partition(";")[0]: y for y in operands}
    layers = [(op.output, by_name.get(op.output.name)) for op in graph.ops if not op.passes_values]
    inputs, outputs = ([port.tensor for port in side] for side in (graph.inputs, graph.outputs))
    pairs = (*zip(inputs, file.inputs, strict=True), *layers, *zip(outputs, file.outputs, strict=True))
    for x, y in dict.fromkeys(pairs):
        if y and x in stored:
            yield similarity(x.name, _real(stored[x], x), _real_in_file(found[y], y))


def _real(stored: np.ndarray, x: Tensor) -> np.ndarray:
    """At the file's one scale, and flat, since a file has four axes where the program may not."""
    return (stored.ravel().astype(np.float64) - x.type.zero_point) * nominal_scale(x.type)


def _real_in_file(values: np.ndarray, x: Operand) -> np.ndarray:
    return (values.ravel().astype(np.float64) - x.zero_point) * (x.scales[0] if x.scales else 1)


def _for_file(stored: np.ndarray, x: Tensor, port: Operand) -> np.ndarray:
    steps = reference.quantise(_real(stored, x), port.type).astype(np.int32) - port.type.zero_point + port.zero_point
    return steps.astype(port.dtype).reshape(port.shape)


def _run(content: bytes, name: str, given: list[np.ndarray], operands: list[Operand]) -> dict[Operand, np.ndarray]:
    arena = _SPARE_ARENA + len(content) + sum(_ARENA_BYTES * math.prod(x.shape) for x in operands)
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder, "arrays.npz")
        np.savez(exchange, np.frombuffer(content, np.uint8), arena, [x.index for x in operands], *given)
        done = subprocess.run(
            [sys.executable, "-P", _CHILD, exchange], capture_output=True, text=True, errors="replace"
        )
        if done.returncode:
            said = done.stderr.strip().rpartition("\n")[2].rstrip(".")
            cause = _ABORTS if done.returncode < 0 else f"{said:.300}. Give an int8 file, from before Vela"
            raise TpuError(f"TFLite-Micro cannot run {name}: {cause}.")
        with np.load(exchange) as arrays:
            return dict(zip(operands, arrays.values(), strict=True))
