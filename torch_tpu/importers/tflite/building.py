"""Builds the torch module of a file's graph, and checks each operator by running it on shapes alone."""

import copy
import operator as python
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import fx, nn

from torch_tpu.importers.tflite.graph import FileGraph, Operand, Operator, Unsupported
from torch_tpu.importers.tflite.integer_layer import integer_graph
from torch_tpu.importers.tflite.integer_ops import INTEGER
from torch_tpu.importers.tflite.layers import IntegerLayer, Layer, RealLayer, TfliteModel, torch_dtype
from torch_tpu.importers.tflite.real_ops import REAL, Options, nearest_options
from torch_tpu.ir.errors import TpuError, VerifyError
from torch_tpu.ir.verify import verify_graph

MAX_LSTM_STEPS = 4096
_PROBE_BATCH = 1009  # a prime that no other axis is likely to have, so that a wrong broadcast shows
_SHOWN = 3  # places listed for each unsupported operator
_MANY_OUTPUTS = ("SPLIT", "SPLIT_V", "UNPACK")
_DTYPES = ("float32", "int32", "int64")  # beside the quantised ones
_KEEP_THEIR_GRID = {  # these only move or pick values, so on real ones they are exact
    *("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "CONCATENATION", "PACK", "SLICE", "STRIDED_SLICE", "GATHER"),
    *("PAD", "PADV2", "MIRROR_PAD", "REVERSE_V2", "TILE", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH", *_MANY_OUTPUTS),
    *("MAX_POOL_2D", "MAXIMUM", "MINIMUM", "REDUCE_MAX", "REDUCE_MIN", "RELU6", "RESIZE_NEAREST_NEIGHBOR"),
    *("ARG_MAX", "ARG_MIN", "DEQUANTIZE", "SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"),
}
_NOT_UINT8 = ("RESIZE_BILINEAR", "BATCH_MATMUL", "ELU", "ABS", "RSQRT", "SQUARED_DIFFERENCE")  # unlike int8's, if any
_INVALID = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, RuntimeError, AssertionError)


def build_model(graph: FileGraph, file: str) -> TfliteModel:
    names = _distinct(x.name.partition(";")[0] for x in (*graph.inputs, *(op.output for op in graph.operators)))
    inputs = dict(zip(names, graph.inputs, strict=False))
    entries = [(name, Operator("QUANTIZE", {}, (replace(x, scales=()),), (x,))) for name, x in inputs.items()]
    problems: dict[str, list[str]] = defaultdict(list)
    layers: list[tuple[Operator, Layer]] = []
    any_batch = True
    for name, op in (*entries, *zip(names[len(inputs) :], graph.operators, strict=True)):
        try:
            layer, takes_batches = _layer(name, op)
            layers.append((op, layer))
            any_batch &= takes_batches
        except Unsupported as form:
            problems[
                f"{'an input' if len(layers) < len(entries) and name in inputs else op.kind} {form}".strip()
            ].append(name)
        except (*_INVALID, VerifyError) as error:
            cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
            raise TpuError(f"{file} is damaged: {name} is not a valid {op.kind}: {cause}. Convert it again.") from error
    if problems:
        listed = "\n".join(f"  {form}: {_some(places)}" for form, places in problems.items())
        raise TpuError(f"{file} has operators that cannot be imported:\n{listed}\nReplace them, and convert it again.")
    output_names = _distinct(y.name.partition(";")[0] for y in graph.outputs)
    return TfliteModel(_wired(graph, layers, file), inputs, output_names, any_batch)


def _wired(graph: FileGraph, layers: list[tuple[Operator, Layer]], file: str) -> fx.GraphModule:
    """The first layers quantise the inputs."""
    root, code, values = nn.Module(), fx.Graph(), dict[Operand | None, fx.Node]()
    for index, (op, _) in enumerate(layers[: len(graph.inputs)]):
        values[op.inputs[0]] = code.placeholder(f"input_{index}")

    def value(x: Operand) -> fx.Node:
        if x not in values:
            raise TpuError(f"{file} is damaged: nothing computes {x.name} before its use. Convert it again.")
        return values[x]

    for index, (op, layer) in enumerate(layers):
        path = f"n{index}_{re.sub(r'[^A-Za-z0-9]+', '_', layer._tpu_name).strip('_')[-48:]}"
        root.add_module(path, layer)
        result = code.call_module(path, tuple(map(value, op.computed_inputs)))
        for place, y in enumerate(op.outputs):
            values[y] = code.call_function(python.getitem, (result, place)) if op.kind in _MANY_OUTPUTS else result
    code.output(tuple(map(value, graph.outputs)))
    return fx.GraphModule(root, code)


def _layer(name: str, op: Operator) -> tuple[Layer, bool]:
    """The operator's module, and whether it treats a first axis of size 1 as a batch."""
    if op.kind not in REAL:
        raise Unsupported
    is_integer = _computes_in_integers(op)
    real = RealLayer(name, op, _options(op))
    probe = copy.deepcopy(real).to("meta")
    probe.grid = None
    if (found := _result_shapes(probe, op, None)) != [y.shape for y in op.outputs]:
        raise ValueError(f"it gives the shape {list(found[0])}, and the file declares {list(op.output.shape)}")
    if is_integer:
        verify_graph(integer_graph(op))
    return IntegerLayer(name, op) if is_integer else real, _takes_batches(probe, op)


def _computes_in_integers(op: Operator) -> bool:
    """Refuses types that have no exact form."""
    tensors = [*op.computed_inputs, *op.outputs]
    if not op.computed_inputs:
        raise Unsupported("of constants alone")
    if not all(0 not in x.shape and min(x.scales, default=1) > 0 for x in tensors):
        raise ValueError("a tensor is empty, or has a scale of zero")
    is_entry = op.kind == "QUANTIZE" and not op.computed_inputs[0].is_quantised
    if odd := [x.dtype for x in tensors[is_entry:] if not x.is_quantised and x.dtype not in _DTYPES]:
        raise Unsupported(f"on {odd[0]}")
    if is_entry or not any(x.is_quantised for x in tensors):
        return False
    dtypes = {x.dtype for x in tensors}
    if op.kind in _KEEP_THEIR_GRID:
        is_rescaled = len({x.type for x in (*op.inputs, *op.outputs) if x and x.is_quantised}) > 1
        if is_rescaled and (op.kind, dtypes) != ("CONCATENATION", {"uint8"}):
            raise Unsupported("that changes the scale")
        return is_rescaled
    is_known = op.kind in INTEGER and all(x.is_quantised for x in tensors)
    is_known &= "uint8" not in dtypes or op.kind not in _NOT_UINT8
    if not is_known or (len(dtypes) > 1 and op.kind != "QUANTIZE"):
        raise Unsupported(f"on {' and '.join(sorted(dtypes))}")
    return True


def _options(op: Operator) -> Options:
    first = op.computed_inputs[0].shape
    facts = {"kind": op.kind, "shape": op.output.shape, "dtype": op.output.dtype, "outputs": len(op.outputs)}
    options = op.options | facts | {"input_shape": first}
    if op.kind == "PADV2" and (fill := op.inputs[2]):
        if fill.data is None:
            raise Unsupported("with a computed value")
        options["fill"] = fill.real.item()
    if op.kind == "SPACE_TO_BATCH_ND" and op.output.dtype == "int8":  # TFLite-Micro pads with the integer 0
        options["fill"] = -op.output.zero_point * op.output.scales[0]
    if op.kind == "UNIDIRECTIONAL_SEQUENCE_LSTM" and first[not options["timeMajor"]] > MAX_LSTM_STEPS:
        raise Unsupported(f"of over {MAX_LSTM_STEPS:,} steps")
    return nearest_options(options, first) if op.kind == "RESIZE_NEAREST_NEIGHBOR" else options


def _result_shapes(probe: RealLayer, op: Operator, batch: int | None) -> list[tuple[int, ...]]:
    shapes = (x.shape if batch is None else (batch, *x.shape[1:]) for x in op.computed_inputs)
    dtypes = map(torch_dtype, op.computed_inputs)
    y = probe(*(torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in zip(shapes, dtypes, strict=True)))
    return [tuple(part.shape) for part in (y if op.kind in _MANY_OUTPUTS else [y])]


def _takes_batches(probe: RealLayer, op: Operator) -> bool:
    if any(x.shape[:1] != (1,) for x in (*op.computed_inputs, *op.outputs)) or op.options.get("timeMajor"):
        return False
    try:
        is_row = op.kind in ("SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION") and len(op.output.shape) == 1
        return not is_row and _result_shapes(probe, op, _PROBE_BATCH) == [
            (_PROBE_BATCH, *y.shape[1:]) for y in op.outputs
        ]
    except _INVALID:
        return False


def _distinct(names: Iterable[str]) -> list[str]:
    found: dict[str, None] = {}
    for index, name in enumerate(names):
        while not name or name in found:
            name = f"{name or 'tensor'}_{index}"
        found[name] = None
    return list(found)


def _some(places: list[str]) -> str:
    return ", ".join(places[:_SHOWN]) + (f" and {len(places) - _SHOWN} more" if places[_SHOWN:] else "")
