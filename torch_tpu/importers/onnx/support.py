"""Finds everything in a graph that cannot be imported, and reports it in one error."""

from collections import defaultdict
from collections.abc import Iterator

import onnx

from torch_tpu.importers.onnx import ops, qlinear  # noqa: F401 (`ops` fills the registry)
from torch_tpu.importers.onnx.errors import UnsupportedOnnx
from torch_tpu.importers.onnx.graph import DTYPES, Graph, Node, type_name
from torch_tpu.importers.onnx.registry import OPS

OLDEST_OPSET = 11
_DYNAMIC_QUANTISATION = {"DynamicQuantizeLinear", "MatMulInteger", "ConvInteger"}
_PACKED_TYPES = {"int4", "uint4", "int2", "uint2", "uint16"}  # as constants that are quantised weights or zero points


def supported_ops() -> list[str]:
    return sorted({name for name in OPS if not name.startswith(":")} | set(qlinear.EXPANSIONS) | {"Constant", "If"})


def require_supported(graph: Graph, path: str) -> None:
    problems, places = list(_problems(graph)), defaultdict(list)
    for what, where in problems:
        places[what].append(where)
    if not places:
        return
    lines = [
        f"  {what}: at {names[0]!r}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")
        for what, names in sorted(places.items())
    ]
    remedy = "Export the model without them, or cut it before them with onnx.utils.extract_model."
    if _DYNAMIC_QUANTISATION.intersection(places):
        remedy += " Dynamic quantisation has no scales to keep: use the float model, or a statically quantised one."
    if any(" in opset " in what for what in places):
        remedy += f" Opsets from {OLDEST_OPSET} are supported, and onnx.version_converter upgrades a file."
    message = "\n".join([f"{path} uses ONNX features that are not supported:", *lines, remedy])
    raise UnsupportedOnnx(message, problems, remedy)


def _problems(graph: Graph) -> Iterator[tuple[str, str]]:
    for port in (*graph.inputs, *graph.outputs):
        if port.kind != "tensor":
            yield f"{port.kind} as an input or output", port.name
        elif port.element_type not in DTYPES and (port.element_type or port in graph.inputs):
            yield f"{type_name(port.element_type)} as an input or output", port.name
    known = set(supported_ops())
    plain_types = {onnx.helper.tensor_dtype_to_np_dtype(element_type).name for element_type in DTYPES}
    for part in graph.walk():
        for name, value in part.constants.items():
            if value.dtype.name not in plain_types | _PACKED_TYPES:
                yield f"{value.dtype.name} as a constant", name.partition("\0")[0]
        used = part.used_names()
        for node in part.nodes:
            if node.op not in known:
                yield node.op, node.name
            elif variant := _refused_variant(node, used):
                yield f"{node.op} {variant}", node.name


def _refused_variant(node: Node, used: set[str]) -> str | None:
    if "." not in node.op:
        if not onnx.defs.has(node.op, node.opset):
            return f"in opset {node.opset}"
        # An older file is fine where the op has not changed since.
        if node.opset < OLDEST_OPSET and onnx.defs.get_schema(node.op, OLDEST_OPSET).since_version > node.opset:
            return f"in opset {node.opset}"
    if node.op == "Constant":
        return f"with {next(iter(node.attributes), 'no value')}"
    if node.op == "If":
        branches = node.branches()
        is_whole = set(branches) == {"then_branch", "else_branch"} and len(node.inputs) == 1 and node.inputs[0]
        fits = all(len(branch.outputs) == len(node.outputs) and not branch.inputs for branch in branches.values())
        return None if is_whole and fits else "without two matching branches"
    if node.op in qlinear.EXPANSIONS:
        return qlinear.refused_variant(node)
    entry = OPS[node.op]
    if unread := [key for key in node.attributes if key not in entry.signature.parameters]:
        return f"with the attribute {unread[0]}"
    if entry.max_outputs is not None and used.intersection(node.outputs[entry.max_outputs :]):
        return "with its optional outputs"
    variant = entry.limit(node) if entry.limit else None
    return variant and f"with {variant}"
