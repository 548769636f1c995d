"""Finds everything in a graph that cannot be imported, and reports it in one error."""

from collections import defaultdict
from collections.abc import Iterator

import onnx

from torch_tpu.importers.onnx import ops, qlinear  # noqa: F401 (`ops` fills the registry)
from torch_tpu.importers.onnx.errors import UnsupportedOnnx
from torch_tpu.importers.onnx.graph import DTYPES, Graph, Node, is_derived, type_name
from torch_tpu.importers.onnx.registry import OPS

DYNAMIC_QUANTISATION = {"DynamicQuantizeLinear", "MatMulInteger", "ConvInteger"}
_STRUCTURE = {"Constant", "If", "Loop", "Scan"}
_PACKED_TYPES = {"int4", "uint4", "int2", "uint2", "uint16"}  # as constants that are quantised weights or zero points
_CONSTANT_TYPES = {onnx.helper.tensor_dtype_to_np_dtype(number).name for number in DTYPES} | _PACKED_TYPES


def supported_ops() -> list[str]:
    return sorted({name for name in OPS if not name.startswith(":")} | set(qlinear.EXPANSIONS) | _STRUCTURE)


def require_supported(graph: Graph, path: str) -> None:
    """Branches and bodies are checked when import reaches them, since an If on a constant never reaches one."""
    if not any(_problems(graph)):
        return
    problems, places = [problem for part in graph.walk() for problem in _problems(part)], defaultdict(list)
    for what, where in problems:
        places[what].append(where)
    lines = [
        f"  {what}: at {names[0]!r}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")
        for what, names in sorted(places.items())
    ]
    remedy = "Export the model without them, or cut it before them with onnx.utils.extract_model."
    if DYNAMIC_QUANTISATION.intersection(places):
        remedy += " Dynamic quantisation has no scales to keep: use the float model, or a statically quantised one."
    message = "\n".join([f"{path} uses ONNX features that are not supported:", *lines, remedy])
    raise UnsupportedOnnx(message, problems, remedy)


def _problems(graph: Graph) -> Iterator[tuple[str, str]]:
    for port in (port for port in (*graph.inputs, *graph.outputs) if not is_derived(port.name)):  # not a branch's
        if port.kind != "tensor":
            yield f"{port.kind} as an input or output", port.name
        elif port.element_type not in DTYPES and (port.element_type or port in graph.inputs):
            yield f"{type_name(port.element_type)} as an input or output", port.name
    for name, value in graph.constants.items():
        if value.dtype.name not in _CONSTANT_TYPES:
            yield f"{value.dtype.name} as a constant", name.partition("\0")[0]
    known, used = set(supported_ops()), graph.used_names()
    for node in graph.nodes:
        if node.op not in known:
            yield node.op, node.name
        elif variant := _refused_variant(node, used):
            yield f"{node.op} {variant}", node.name


def _has_matching_body(node: Node) -> bool:
    body = node.branches().get("body")
    if body is None or len(body.inputs) != len(node.inputs):
        return False
    if node.op == "Loop":
        return len(body.outputs) - 1 == len(node.outputs) >= len(node.inputs) - 2 >= 0
    states = len(node.inputs) - node.attributes.get("num_scan_inputs", 0)
    return 0 <= states < len(node.inputs) and len(body.outputs) == len(node.outputs) >= states


def _refused_variant(node: Node, used: set[str]) -> str | None:
    if "." not in node.op and not onnx.defs.has(node.op, node.opset):
        return f"in opset {node.opset}"
    if node.op == "Constant":
        return f"with {next(iter(node.attributes), 'no value')}"
    if node.op == "If":
        branches = node.branches()
        is_whole = set(branches) == {"then_branch", "else_branch"} and len(node.inputs) == 1 and node.inputs[0]
        fits = all(len(branch.outputs) == len(node.outputs) and not branch.inputs for branch in branches.values())
        return None if is_whole and fits else "without two matching branches"
    if node.op in ("Scan", "Loop"):
        return None if _has_matching_body(node) else "without a matching body"
    if node.op in qlinear.EXPANSIONS:
        return qlinear.refused_variant(node)
    entry = OPS[node.op]
    if unread := [key for key in node.attributes if key not in entry.signature.parameters]:
        return f"with the attribute {unread[0]}"
    if node.op != "MaxPool" and entry.max_outputs is not None and used.intersection(node.outputs[entry.max_outputs :]):
        return "with its optional outputs"
    variant = entry.limit(node) if entry.limit else None
    return variant and f"with {variant}"
