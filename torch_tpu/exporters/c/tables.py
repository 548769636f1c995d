"""An executable's ops and ports as the initialisers of `tpu_op` and `tpu_tensor` in `files/tpu_runtime.h`."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import Requant
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.graph import Port, Scan
from torch_tpu.ir.packing import panel_layout, parameter_layout
from torch_tpu.ir.tensors import DType, Tensor

OP_BYTES, TENSOR_BYTES = 72, 40
_DTYPES = (DType.U8, DType.I8, DType.I16, DType.I32, DType.I64, DType.F32, DType.I4, DType.BOOL)  # in the enum's order
_USER_DTYPES = {"bool": "BOOL", "uint8": "U8", "int8": "I8", "int16": "I16", "int32": "I32", "int64": "I64"}


class CPort(NamedTuple):
    name: str
    variable: str
    c_type: str
    shape: tuple[int, ...]
    count: int  # type: ignore[assignment]
    scales: list[str]  # only where the caller handles quantised integers
    zero_point: int
    channel_axis: int
    fields: str


class Tables:
    """Gathers the integer arguments that ops and ports point into. Equal lists are stored once."""

    def __init__(self) -> None:
        self.arguments: list[int] = []
        self._starts: dict[tuple[int, ...], int] = {}

    def op(self, op: ops.Op) -> str:
        if isinstance(op, ops.Movement | Scan):
            return ".kind = TPU_MOVE"
        _demand_integers(op)
        operands = [*op.inputs, *op.inputs[:1] * (3 - len(op.inputs)), op.output]
        fields: dict[str, object] = {
            "kind": f"TPU_{op.kind.upper()}",
            "mode": f"TPU_{_mode(op).upper()}",
            "arguments": self._store(_arguments(op)),
            "dtype": _braced(f"TPU_{x.dtype.name}" for x in operands),
            "zero_point": _braced(x.type.zero_point for x in operands),
            "low": _int64(op.output.type.qmin),
            "high": _int64(op.output.type.qmax),
        }
        if isinstance(op, ops.Norm):
            fields["eps"] = op.int_eps
        if isinstance(end := op.epilogue, Requant):
            low, high = _bits(end.clamp) if op.output.dtype.is_float else map(int, end.clamp)
            fields |= {"low": _int64(low), "high": _int64(high), "terms": op.terms}
            fields["rounding"] = f"TPU_{end.rounding.upper()}"
            if isinstance(op, ops.Conv) or end.channels > 1:
                fields["per_channel"] = 1
            else:
                fields |= {
                    "multiplier": _braced(end.multiplier[:, 0]),
                    "offset": end.offset[0],
                    "rshift": end.rshift[0],
                }
        return _designated(fields)

    def port(self, port: Port, variable: str, address: int) -> CPort:
        tensor, kind, shape = port.tensor, port.tensor.type, port.shape or (1,)
        _demand_storage(port.name, [tensor])
        scales = np.ravel(np.asarray(kind.scale, np.float32))
        strides = [math.prod(shape[axis + 1 :]) for axis in port.order]
        fields = {
            "low": _int64(kind.qmin),
            "high": _int64(kind.qmax),
            "zero_point": kind.zero_point,
            "address": address,
            "arguments": self._store([*tensor.shape, *strides, *_bits(scales)]),
            "scales": len(scales),
            "rank": len(shape),
            "dtype": f"TPU_{kind.dtype.name}",
            "user_dtype": f"TPU_{_USER_DTYPES.get(port.dtype, 'F32')}",
        }
        c_type = "float" if port.is_float else "uint8_t" if port.dtype == "bool" else f"{port.dtype}_t"
        quantised = not port.is_float and (kind.scale, kind.zero_point) != (1.0, 0)
        texts = [f"{scale:.8e}f" for scale in scales] if quantised else []
        count, axis = tensor.size, port.order[-1]
        return CPort(port.name, variable, c_type, port.shape, count, texts, kind.zero_point, axis, _designated(fields))

    def _store(self, arguments: list[int]) -> int:
        key = tuple(map(int, arguments))
        if key not in self._starts:
            self._starts[key] = len(self.arguments)
            self.arguments += key
        return self._starts[key]


def _demand_integers(op: ops.Op) -> None:
    """Floats may be converted, and a last layer may give them."""
    _demand_storage(op.name, [*op.inputs, op.output])
    if not isinstance(op, ops.Convert) and any(x.dtype.is_float for x in op.inputs):
        raise _float_error(op.name)


def _demand_storage(name: str, tensors: list[Tensor]) -> None:
    if any(x.dtype not in _DTYPES for x in tensors):
        raise _float_error(name)
    if any(abs(x.type.zero_point) >= 2**31 for x in tensors):
        raise TpuError(f"{name} has a zero point beyond 32 bits, which C export lacks. Give it a narrower type.")


def _float_error(name: str) -> TpuError:
    return TpuError(
        f"{name} computes in floating point, and C export takes integer programs. Calibrate the model, and use the "
        "precision int8, int16 or w4a8 for every layer."
    )


def _mode(op: ops.Op) -> str:
    if isinstance(op, ops.Resample):
        return "sum" if op.terms else "max"
    if isinstance(op, ops.Norm):
        return "centre" if op.centre else "none"
    return op.function if isinstance(op, ops.Pairwise) else getattr(op, "mode", "none")


def _arguments(op: ops.Op) -> list[int]:
    """In the order that each kernel's comment gives."""
    match op:
        case ops.Conv():
            panel = panel_layout(op)
            layout = [panel.width, panel.lanes, panel.run, panel.epilogue_bytes, panel.nbytes]
            return [*_window(op), op.weight.shape[-1], op.depthwise, *layout, _DTYPES.index(op.weight.dtype)]
        case ops.Pool():
            return _window(op)
        case ops.MatMul():
            return [op.transposed]
        case ops.Reduce():
            return [op.axes[0], len(op.axes)]
        case ops.Resample():
            return [op.axis, op.depth, parameter_layout(op).block_bytes]
        case ops.Softmax():
            return [op.exp_multiplier, op.exp_rshift, op.exp_limit, ops.EXP2_BITS, ops.SOFTMAX_BITS, *ops.EXP2_CUBIC]
        case ops.Norm():
            return [ops.NORM_BITS]
        case ops.Div():
            return [op.lshift]
        case ops.Lookup():
            return [17 - (len(op.table) - 1).bit_length()]
        case ops.Convert():
            scales = _bits((op.output if op.inputs[0].dtype.is_float else op.inputs[0]).type.scale)
            return [len(scales), *scales]
        case ops.WeightedSum() | ops.Mul() | ops.Pairwise() | ops.Select():
            return []
    raise TpuError(f"{op.name}: C export has no kernel for {op.kind}. Export the model without that layer.")


def _window(op: ops.Windowed) -> list[int]:
    axes = len(op.kernel)
    rows = zip(op.kernel, op.stride, op.dilation, op.padding, op.inputs[0].shape[-1 - axes : -1], strict=True)
    return [axes, *(value for row in rows for value in row), *[0] * (5 * (3 - axes))]


def _bits(floats: object) -> list[int]:
    return np.ravel(np.asarray(floats, np.float32)).view(np.int32).tolist()


def _int64(value: int) -> str:
    """The least integer has no literal in C."""
    return "INT64_MIN" if value == -(2**63) else str(min(value, 2**63 - 1))


def _braced(values: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, values))}}}"


def _designated(fields: dict[str, object]) -> str:
    return ", ".join(f".{name} = {value}" for name, value in fields.items())
