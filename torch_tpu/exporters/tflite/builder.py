"""Collects tensors and operators, and packs them as a .tflite file."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.graph import Graph, Port
from torch_tpu.ir.tensors import DType, Tensor
from torch_tpu.ir.tflite.grids import file_values, nominal_scale, origin
from torch_tpu.ir.tflite.schema import load_schema

ALIGNMENT = 16  # of each buffer: kernels and Ethos-U read constants in place
MAX_BYTES = 2**31 - 2**24  # of constants, in a format of 31-bit offsets
_SCHEMA_VERSION = 3
_DTYPES = {DType.U8: "INT8", DType.I16: "INT16", DType.I32: "INT32"}
# The versions that LiteRT's converter gives each operator for int8 and for int16, where they are not (2, 3).
_VERSIONS = {
    **dict.fromkeys(("RESHAPE", "HARD_SWISH"), (1, 1)),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), (3, 4)),
    **dict.fromkeys(("LEAKY_RELU", "QUANTIZE", "LOGISTIC", "ARG_MAX"), (2, 2)),
    **dict.fromkeys(("ADD", "MUL", "MAXIMUM", "MINIMUM"), (2, 4)),
    "FULLY_CONNECTED": (5, 7),
    "TRANSPOSE": (2, 5),
}


class _Buffer:
    """The schema's own class does not align its data."""

    def __init__(self, schema: Any, content: bytes) -> None:
        self.schema, self.content = schema, content

    def Pack(self, builder: Any) -> int:
        if self.content:
            builder.Prep(ALIGNMENT, len(self.content))
            data = builder.CreateByteVector(self.content)
        self.schema.BufferStart(builder)
        if self.content:
            self.schema.BufferAddData(builder, data)
        return int(self.schema.BufferEnd(builder))


class Builder:
    """Operands are indices of the file's tensors."""

    def __init__(self) -> None:
        self.schema = load_schema()
        self.tensors: list[Any] = []
        self.operators: list[Any] = []
        self._indices: dict[Tensor, int] = {}
        self._names: set[str] = set()
        self._codes: dict[tuple[str, int], int] = {}
        self._buffers = [_Buffer(self.schema, b"")]
        self._digests: dict[bytes, int] = {}

    def __getitem__(self, x: Tensor) -> int:
        """An activation, or a constant that stands for one."""
        if x not in self._indices:
            index = self._indices[x] = self._tensor(x.name, x.shape, _DTYPES[x.dtype])
            if x.dtype is not DType.I32:
                self._quantise(index, [nominal_scale(x.type)], x.type.zero_point - origin(x.type))
            if x.data is not None:
                self._fill(index, file_values(x.data, x.type))
        return self._indices[x]

    def constant(self, name: str, data: np.ndarray, scales: Any = None, axis: int = 0) -> int:
        index = self._tensor(name, data.shape, data.dtype.name.upper())
        self._fill(index, data)
        if scales is not None:
            self._quantise(index, scales, 0, axis)
        return index

    def integers(self, name: str, values: Any) -> int:
        return self.constant(name, np.array(values, np.int32))

    def operator(self, kind: str, inputs: Sequence[int], y: Tensor, options: str = "", **fields: Any) -> None:
        """`options` is the name of the schema's table, less "Options"."""
        operator, code = self.schema.OperatorT(), (kind, _VERSIONS.get(kind, (2, 3))[y.dtype is DType.I16])
        operator.opcodeIndex = self._codes.setdefault(code, len(self._codes))
        operator.inputs, operator.outputs = list(inputs), [self[y]]
        if options:
            operator.builtinOptionsType = getattr(self.schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = self._table(f"{options}Options", **fields)
        self.operators.append(operator)

    def packed(self, graph: Graph) -> bytes:
        """The signature has the ports' names, and the tensors their layers'."""
        import flatbuffers

        size = sum(len(buffer.content) for buffer in self._buffers)
        if size > MAX_BYTES:
            raise TpuError(f"The constants take {size:,} bytes, over a file's {MAX_BYTES:,}. Split the model.")

        def named(ports: Sequence[Port]) -> list[Any]:
            return [self._table("TensorMap", name=port.name, tensorIndex=self[port.tensor]) for port in ports]

        inputs, outputs = named(graph.inputs), named(graph.outputs)
        main = self._table("SubGraph", name="main", tensors=self.tensors, operators=self.operators)
        main.inputs, main.outputs = ([entry.tensorIndex for entry in side] for side in (inputs, outputs))
        model = self._table("Model", version=_SCHEMA_VERSION, description="torch_tpu", subgraphs=[main])
        model.operatorCodes, model.buffers = [self._code(*code) for code in self._codes], self._buffers
        model.signatureDefs = [
            self._table("SignatureDef", signatureKey="serving_default", inputs=inputs, outputs=outputs)
        ]
        builder = flatbuffers.Builder(size + 2**16)
        builder.Finish(model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def _table(self, table: str, /, **fields: Any) -> Any:
        made = getattr(self.schema, f"{table}T")()
        vars(made).update(fields)
        return made

    def _code(self, kind: str, version: int) -> Any:
        number = getattr(self.schema.BuiltinOperator, kind)
        return self._table("OperatorCode", builtinCode=number, deprecatedBuiltinCode=min(number, 127), version=version)

    def _tensor(self, name: str, shape: Sequence[int], dtype: str) -> int:
        name = f"{name}~{len(self.tensors)}" if name in self._names else name
        self._names.add(name)
        kind = getattr(self.schema.TensorType, dtype)
        self.tensors.append(self._table("Tensor", name=name, shape=list(shape), type=kind, hasRank=True))
        return len(self.tensors) - 1

    def _quantise(self, index: int, scales: Any, zero_point: int, axis: int = 0) -> None:
        fields = {"scale": np.array(scales, np.float32), "zeroPoint": np.full(len(scales), zero_point, np.int64)}
        self.tensors[index].quantization = self._table("QuantizationParameters", quantizedDimension=axis, **fields)

    def _fill(self, index: int, data: np.ndarray) -> None:
        """Equal constants share a buffer."""
        content = data.tobytes()
        number = self._digests.setdefault(hashlib.sha256(content).digest(), len(self._buffers))
        if number == len(self._buffers):
            self._buffers.append(_Buffer(self.schema, content))
        self.tensors[index].buffer = number
