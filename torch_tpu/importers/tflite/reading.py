"""Parses a .tflite file's main graph, refusing whatever is damaged or too large."""

import math
import os
import struct
from dataclasses import replace
from typing import Any

import numpy as np

from torch_tpu.importers.tflite.graph import FileGraph, Operand, Operator
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.files import FileLike, file_name, on_disk
from torch_tpu.ir.tensors import MAX_RANK
from torch_tpu.ir.tflite.schema import enum_names, load_schema

MAX_FILE_BYTES = 2**31  # a flatbuffer's own limit
MAX_OPERATORS = 10_000
MAX_OPERANDS = 100_000  # counted at each use
MAX_ELEMENTS = 2**28  # of one tensor
MAX_AXIS = 2**24
_SHARING = 64  # tensors may share buffers until their bytes are this many times the file's
_NAME_BYTES = 200
_DTYPES = {"float32", "float16", "int8", "uint8", "int16", "int32", "int64", "bool"}
_SHAPE_OPERANDS = {"RESHAPE": 1, "RESIZE_BILINEAR": 1, "RESIZE_NEAREST_NEIGHBOR": 1, "TRANSPOSE_CONV": 0}


class _Damage(Exception):
    pass


def read_graph(path: FileLike) -> FileGraph:
    """Only what the outputs depend on. Constants that the file stores narrow for a float operator become floats."""
    name, content = file_name(path), read_content(path)
    if content[4:8] != b"TFL3":
        raise TpuError(f"{name} is not a TFLite model: it lacks the mark TFL3. Check that the download is whole.")
    try:
        return _Reader(content, name).graph()
    except (_Damage, struct.error, ValueError, TypeError, IndexError, OverflowError, AttributeError) as error:
        cause = error if isinstance(error, _Damage) else "a table or vector lies outside the file"
        raise TpuError(f"{name} is damaged: {cause}. Convert or download it again.") from error


def read_content(file: FileLike) -> bytes:
    """The file's bytes, or just the first few if they show that it is no TFLite model."""
    try:
        with on_disk(file) as path, open(path, "rb") as opened:
            if os.fstat(opened.fileno()).st_size <= MAX_FILE_BYTES:
                start = opened.read(8)
                return start + opened.read(MAX_FILE_BYTES) if start[4:] == b"TFL3" else start
    except OSError as error:
        raise TpuError(f"Cannot read the TFLite model {file_name(file)}: {error.strerror}. Check the path.") from error
    raise TpuError(f"{file_name(file)} is over the limit of {MAX_FILE_BYTES:,} bytes. Split the model.")


class _Reader:
    def __init__(self, content: bytes, name: str) -> None:
        self.schema, self.content, self.name = load_schema(), content, name
        self.model = self.schema.Model.GetRootAs(content, 0)
        _need(self.model.SubgraphsLength() > 0, "it has no graph")
        self.main = self.model.Subgraphs(0)
        self.operands: dict[int, Operand] = {}
        self.uses = self.bytes = 0
        self.kinds, self.dtypes = map(enum_names, (self.schema.BuiltinOperator, self.schema.TensorType))

    def limit(self, count: int, most: int, what: str) -> None:
        if count > most:
            raise TpuError(f"{self.name} is over the limit of {most:,} {what}. Split the model, or convert it again.")

    def graph(self) -> FileGraph:
        main = self.main
        self.limit(main.OperatorsLength(), MAX_OPERATORS, "operators")
        inputs = tuple(map(self.operand, self.indices(main, "Inputs")))
        operators = [op for index in range(main.OperatorsLength()) if (op := self.operator(main.Operators(index)))]
        outputs = tuple(map(self.operand, self.indices(main, "Outputs")))
        _need(bool(inputs and outputs), "it has no inputs or no outputs")
        _need(len(set(inputs)) == len(inputs) and all(x.data is None for x in inputs), "an input is not its own")
        needed, live = set(outputs), []
        for op in reversed(operators):
            if needed.intersection(op.outputs):
                needed.update(op.computed_inputs)
                live.append(op)
        return FileGraph(inputs, tuple(reversed(live)), outputs)

    def indices(self, table: Any, field: str) -> list[int]:
        count = getattr(table, f"{field}Length")()
        self.uses += count
        self.limit(self.uses, MAX_OPERANDS, "operands")
        return getattr(table, f"{field}AsNumpy")().tolist() if count else []

    def operator(self, table: Any) -> Operator | None:
        _need(table.OpcodeIndex() < self.model.OperatorCodesLength(), "an operator has no code")
        code = self.model.OperatorCodes(table.OpcodeIndex())
        number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
        kind = self.kinds.get(number, f"builtin {number}")
        if kind == "CUSTOM":
            kind = f"custom {self.text(code.CustomCode())}"
        # The output's declared shape says what these operands would, and they are often computed from the batch size.
        given = enumerate(self.indices(table, "Inputs"))
        inputs = tuple(None if i == -1 or at == _SHAPE_OPERANDS.get(kind) else self.operand(i) for at, i in given)
        written = self.indices(table, "Outputs")
        outputs = tuple(map(self.operand, written))
        _need(all(y.data is None for y in outputs), "an operator writes a constant")
        if kind == "DEQUANTIZE" and inputs and inputs[0] and inputs[0].data is not None and outputs:
            self.operands[written[0]] = replace(inputs[0], dtype="float32", scales=(), data=inputs[0].real)
            return None
        return Operator(kind, self.options(table), inputs, outputs)

    def options(self, table: Any) -> dict[str, Any]:
        """Its scalars. Options that hold vectors repeat what the shapes say, or belong to unsupported operators."""
        name = enum_names(self.schema.BuiltinOptions).get(table.BuiltinOptionsType(), "NONE")
        if name == "NONE" or (where := table.BuiltinOptions()) is None:
            return {}
        options, defaults = getattr(self.schema, name)(), vars(getattr(self.schema, f"{name}T")())
        options.Init(where.Bytes, where.Pos)
        scalars = (key for key, default in defaults.items() if isinstance(default, int | float))
        return {key: getattr(options, key[0].upper() + key[1:])() for key in scalars}

    def operand(self, index: int) -> Operand:
        if index not in self.operands:
            _need(0 <= index < self.main.TensorsLength(), "an operand is no tensor")
            self.operands[index] = replace(self.tensor(self.main.Tensors(index)), index=index)
        return self.operands[index]

    def tensor(self, table: Any) -> Operand:
        name, dtype = self.text(table.Name()), self.dtypes.get(table.Type(), "unknown").lower()
        self.limit(table.ShapeLength(), MAX_RANK, "axes in a tensor")
        shape = tuple(table.ShapeAsNumpy().tolist()) if table.ShapeLength() else ()
        _need(min(shape, default=0) >= 0, f"{name} has the shape {list(shape)}")
        self.limit(math.prod(shape), MAX_ELEMENTS, "elements in a tensor")
        self.limit(max(shape, default=0), MAX_AXIS, "elements along an axis")
        operand = Operand(name, shape, f"sparse {dtype}" if table.Sparsity() else dtype)
        if operand.dtype not in _DTYPES:
            return operand
        if (grid := table.Quantization()) and grid.ScaleLength() and "float" not in dtype:
            operand = self.quantised(operand, grid)
        if table.IsVariable():  # an LSTM's state, which starts from zero
            self.count_bytes(math.prod(shape))
            return replace(operand, data=np.full(shape, operand.zero_point, dtype))
        return replace(operand, data=self.data(table.Buffer(), operand))

    def quantised(self, x: Operand, grid: Any) -> Operand:
        self.count_bytes(4 * grid.ScaleLength() + 8 * grid.ZeroPointLength())
        scales, zeros = grid.ScaleAsNumpy(), grid.ZeroPointAsNumpy() if grid.ZeroPointLength() else np.zeros(1, int)
        axis = grid.QuantizedDimension() if len(x.shape) > 1 else 0  # some files give a bias its weight's axis
        limits = np.iinfo(x.dtype)
        _need(np.isfinite(scales).all() and (scales >= 0).all(), f"{x.name} has a scale that is negative or not finite")
        _need((zeros == zeros[0]).all() and limits.min <= zeros[0] <= limits.max, f"{x.name} has a bad zero point")
        _need(len(scales) == 1 or x.shape[axis : axis + 1] == scales.shape, f"the scales of {x.name} fit no axis")
        return replace(x, scales=tuple(scales.tolist()), zero_point=int(zeros[0]), axis=axis)

    def data(self, index: int, x: Operand) -> np.ndarray | None:
        _need(index == 0 or index < self.model.BuffersLength(), f"{x.name} has no buffer")
        if index >= self.model.BuffersLength():
            return None
        buffer = self.model.Buffers(index)
        if buffer.Offset() > 1:  # it follows the flatbuffer
            raw = np.frombuffer(self.content, np.uint8, buffer.Size(), buffer.Offset())
        elif buffer.DataLength():
            raw = buffer.DataAsNumpy()
        else:
            return None
        self.count_bytes(len(raw))
        _need(len(raw) == math.prod(x.shape) * np.dtype(x.dtype).itemsize, f"the data of {x.name} has the wrong size")
        return raw.copy().view(x.dtype).reshape(x.shape)

    def count_bytes(self, count: int) -> None:
        self.bytes += count
        self.limit(self.bytes, _SHARING * len(self.content) + 2**20, "bytes of constants, for a file of its size")

    def text(self, raw: bytes | None) -> str:
        self.count_bytes(len(raw or b""))
        decoded = (raw or b"")[:_NAME_BYTES].decode(errors="replace")
        return "".join(letter if letter.isprintable() else "_" for letter in decoded)


def _need(holds: object, damage: str) -> None:
    if not holds:
        raise _Damage(damage)
