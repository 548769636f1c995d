"""Restates a model in ops that the importer has, by onnx's own converter and function bodies."""

from collections.abc import Container, Iterator

import onnx
import onnx.inliner
import onnx.version_converter
from onnx import helper

from torch_tpu.importers.onnx.ops.resize import OLD_ROUNDING

OLDEST_OPSET = 11
_MAX_BODY_DEPTH = 2  # the body of SoftmaxCrossEntropyLoss uses another op that only has a body


def _has_changed(op: str, opset: int) -> bool:
    """Whether an op of an older opset means something else than it does in those that the importer knows."""
    return opset < OLDEST_OPSET and onnx.defs.get_schema(op, OLDEST_OPSET).since_version > opset


def upgraded(model: onnx.ModelProto, opset: int, known: Container[str]) -> onnx.ModelProto:
    """The same object, if there is nothing to restate."""
    ops = _standard_ops(model, opset)
    if "Scan" in ops and opset == 8:
        raise ValueError("Scan with a batch axis is not supported")
    if any(_has_changed(op, opset) for op in ops):
        return _converted(model)
    for _ in range(_MAX_BODY_DEPTH):
        schemas = [onnx.defs.get_schema(op, opset) for op in _standard_ops(model, opset) if op not in known]
        functions = (s for s in schemas if s.has_function or s.has_context_dependent_function)  # type: ignore[attr-defined]
        if not (spelt := {schema.name: schema for schema in functions}):
            break
        model = _inlined(model, spelt)
    return model


def _inlined(model: onnx.ModelProto, schemas: dict[str, onnx.defs.OpSchema]) -> onnx.ModelProto:
    typed = onnx.shape_inference.infer_shapes(model)  # a body may depend on its inputs' types
    for node in _nodes(typed.graph):
        if not node.domain and node.op_type in schemas:  # older inliners leave out an attribute that has its default
            given = {"", *(attribute.name for attribute in node.attribute)}
            defaults = (attribute.default_value for attribute in schemas[node.op_type].attributes.values())
            node.attribute.extend(default for default in defaults if default.name not in given)
    return onnx.inliner.inline_selected_functions(typed, [("", name) for name in schemas], inline_schema_functions=True)


def _standard_ops(model: onnx.ModelProto, opset: int) -> list[str]:
    ops = {node.op_type for node in _nodes(model.graph) if not node.domain}
    return sorted(op for op in ops if onnx.defs.has(op, opset))


def _converted(model: onnx.ModelProto) -> onnx.ModelProto:
    """The converter gives Upsample and the first Resize the later defaults, which place pixels elsewhere."""
    converted = onnx.version_converter.convert_version(model, OLDEST_OPSET)
    placing = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": OLD_ROUNDING}
    for node in _nodes(converted.graph):
        if node.op_type == "Resize":
            kept = [attribute for attribute in node.attribute if attribute.name not in placing]
            del node.attribute[:]
            node.attribute.extend([*kept, *(helper.make_attribute(*pair) for pair in placing.items())])
    return converted


def _nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)
