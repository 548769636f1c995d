"""The ONNX form of wide tables and norms, and of TFLite's routines, against the reference executor."""

from dataclasses import replace

import numpy as np
import pytest

from tests.exporters.test_onnx_qdq import run_onnx
from tests.graph_maker import I16, U8, GraphMaker
from torch_tpu.device_sim import reference
from torch_tpu.exporters.onnx.qdq import onnx_model
from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import Requant
from torch_tpu.ir.ops.tflite import Logistic, StagedSum, TfliteSoftmax
from torch_tpu.ir.tensors import INDEX, DType, TensorType

I30 = TensorType(DType.I32, 1.0, 0, -(2**30), 2**30)
SHAPE = (31, 40)


def shifted(kind, rshift):
    return Requant(np.int32([[1]]), np.int64([0]), np.int32([rshift]), "half_up", (kind.qmin, kind.qmax))


def table(kind, spacing, bits):
    def make(maker, x):
        entries = maker.constant((len(ops.table_points(kind, spacing, bits)),), I30).data
        fields = {"spacing": spacing, "mantissa_bits": bits * (spacing == "log")}
        return maker.emit(ops.Lookup, (x,), maker.tensor(SHAPE, I30), table=entries, **fields)

    return kind, make, 0


def staged_sum(maker, x):
    fields = {
        "factors": (2**30, 1500000000),
        "shifts": (31, 32),
        "lshift": 20,
        "subtract": True,
        "epilogue": shifted(U8, 20),
    }
    return maker.emit(StagedSum, (x, maker.constant((1, 40))), maker.tensor(SHAPE, U8), **fields)


def softmax(maker, x):
    exponentials = np.int32((2**31 - 1) * np.exp(-np.arange(256) / 10))
    return maker.emit(TfliteSoftmax, (x,), maker.tensor(SHAPE, TensorType.plain(DType.U8)), exponentials=exponentials)


def tanh(maker, x):
    return maker.emit(Logistic, (x,), maker.tensor(SHAPE, I16), function="tanh", gain=20000, shift=14)


def norm(maker, x):
    return maker.emit(ops.Norm, (x,), maker.tensor(SHAPE, I16), centre=True, eps=0.0, epilogue=shifted(I16, 6))


def product(maker, x):
    return maker.emit(ops.Mul, (x, x), maker.tensor(SHAPE, INDEX), epilogue=shifted(INDEX, 0))


CASES = {
    "octaves": table(INDEX, "log", 0),
    "fine octaves": table(INDEX, "log", 5),
    "negative octaves": table(replace(I30, qmin=-700, qmax=-3), "log", 3),
    "turns": table(INDEX, "turn", 8),
    "staged sum": (U8, staged_sum, 1),
    "softmax": (U8, softmax, 1),
    "tanh": (I16, tanh, 0),
    "norm": (I30, norm, 1),
    "product": (replace(I30, qmin=-46000, qmax=46000), product, 0),
}


@pytest.mark.parametrize("case", CASES)
def test_the_op_is_exact_or_within_a_step(case):
    (kind, make, allowed), maker = CASES[case], GraphMaker()
    graph = maker.finish([make(maker, maker.input(SHAPE, kind))])
    values = maker.rng.integers(kind.qmin, kind.qmax, SHAPE, endpoint=True)
    x = np.clip(values >> np.arange(31)[:, None] % kind.magnitude.bit_length(), kind.qmin, kind.qmax).astype(np.int32)
    np.testing.assert_allclose(run_onnx(onnx_model(graph), [x]), reference.run(graph, [x]), rtol=0, atol=allowed)
