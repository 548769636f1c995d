"""Builds small .tflite files with the schema's own classes, and seeded ones of a single operator."""

import io
from typing import NamedTuple

import flatbuffers
import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema

import torch_tpu

SAME, VALID = 0, 1


class Tensor(NamedTuple):
    index: int
    shape: tuple
    dtype: str
    scale: float
    zero_point: int


class File:
    """`dtype` is that of its activations. Scales, zero points and constants are drawn from the seed.

    With `ties`, ratios of scales are all but simple fractions, so results show how a runtime rounds those ratios.
    """

    def __init__(self, dtype="int8", seed=0, ties=False):
        self.dtype, self.rng, self.ties = dtype, np.random.default_rng(seed), ties
        self.unit = self.rng.uniform(0.8, 1.2) if ties else 1
        self.graph, self.model = schema.SubGraphT(), schema.ModelT()
        self.graph.tensors, self.graph.operators = [], []
        self.model.version, self.model.subgraphs = 3, [self.graph]
        self.model.operatorCodes, self.model.buffers = [], [schema.BufferT()]
        self.inputs, self.outputs = [], []

    def tensor(self, shape, dtype=None, scale=None, zero_point=None, data=None, axis=0):
        dtype, entry = dtype or self.dtype, schema.TensorT()
        entry.name, entry.shape = f"t{len(self.graph.tensors)}", [int(size) for size in shape]
        entry.type = getattr(schema.TensorType, dtype.upper())
        if dtype in ("int8", "uint8", "int16") and scale is None:
            scale = self.rng.uniform(0.02, 0.08) / 256 ** (dtype == "int16")
            scale = self._simple(scale) * (self.unit if self.ties and self.pick(0, 3) else 1)
        if scale is not None:
            if zero_point is None:
                zero_point = {"int8": self.pick(-60, 60), "uint8": self.pick(70, 190)}.get(dtype, 0)
            entry.quantization = schema.QuantizationParametersT()
            entry.quantization.scale = np.atleast_1d(scale).astype(np.float32)
            entry.quantization.zeroPoint = np.full(np.size(scale), zero_point, np.int64)
            entry.quantization.quantizedDimension = axis
        if data is not None:
            entry.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT())
            self.model.buffers[-1].data = np.frombuffer(np.asarray(data).astype(dtype).tobytes(), np.uint8)
        self.graph.tensors.append(entry)
        scale = 1.0 if scale is None else np.float32(scale)
        return Tensor(len(self.graph.tensors) - 1, tuple(entry.shape), dtype, scale, zero_point or 0)

    def _simple(self, scale):
        fraction, exponent = np.frexp(scale)
        return np.ldexp(np.rint(fraction * 4) / 4, exponent) if self.ties else scale

    def pick(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def values(self, shape, dtype):
        if dtype.startswith("float"):
            return self.rng.normal(size=shape).astype(dtype)
        return self.rng.integers(np.iinfo(dtype).min + 1, np.iinfo(dtype).max + 1, shape).astype(dtype)

    def input(self, *shape, **grid):
        self.inputs.append(self.tensor(shape, **grid))
        return self.inputs[-1]

    def like(self, x, shape, data=None):
        grid = {} if x.dtype == "float32" else {"scale": x.scale, "zero_point": x.zero_point}
        return self.tensor(shape, x.dtype, data=data, **grid)

    def constant(self, *shape):
        return self.tensor(shape, data=self.values(shape, self.dtype))

    def ints(self, values):
        return self.tensor(np.shape(values), "int32", data=values)

    def weights(self, x, shape, axis=0, per_channel=True):
        """A weight and its bias."""
        count, depth = shape[axis], np.prod(shape) / shape[axis]
        if self.dtype == "float32":
            return self.constant(*shape), self.constant(count)
        dtype = "uint8" if self.dtype == "uint8" else "int8"
        scale = self.rng.uniform(0.004, 0.01, count if per_channel and dtype == "int8" else None) / depth**0.5
        scale, zero_point = self._simple(scale), None if dtype == "uint8" else 0
        weight = self.tensor(shape, dtype, scale, zero_point, self.values(shape, dtype), axis)
        wide, bias = self.dtype == "int16", self.rng.integers(-3000, 3000, count)
        return weight, self.tensor([count], "int64" if wide else "int32", x.scale * weight.scale, 0, bias * 256**wide)

    def op(self, kind, inputs, outputs, options=None, **fields):
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, kind)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        operator.opcodeIndex = len(self.model.operatorCodes)
        self.model.operatorCodes.append(code)
        self.outputs = outputs if isinstance(outputs, list) else [outputs]
        operator.inputs, operator.outputs = ([x.index if x else -1 for x in side] for side in (inputs, self.outputs))
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")()
            vars(operator.builtinOptions).update(fields)
        self.graph.operators.append(operator)
        return outputs

    def packed(self):
        self.graph.inputs, self.graph.outputs = ([x.index for x in side] for side in (self.inputs, self.outputs))
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def samples(self):
        """Stored inputs."""
        return [self.values(x.shape, x.dtype) for x in self.inputs]

    def window(self, x, kernel, dilates=False):
        """Random options for sliding over `x`, and the output's height and width."""
        options = {"padding": self.pick(0, 1), "strideH": self.pick(1, 3), "strideW": self.pick(1, 2)}
        gaps = (self.pick(1, 2), self.pick(1, 2)) if dilates else (1, 1)
        options |= {"dilationHFactor": gaps[0], "dilationWFactor": gaps[1]} if dilates else {}
        spans = [
            n - (k - 1) * gap * (options["padding"] == VALID)
            for n, k, gap in zip(x.shape[1:3], kernel, gaps, strict=True)
        ]
        sizes = -(-spans[0] // options["strideH"]), -(-spans[1] // options["strideW"])
        return options | {"fusedActivationFunction": self.pick(0, 3)}, sizes


def conv(f, depthwise=False):
    x, kernel = f.input(1, f.pick(7, 10), f.pick(7, 10), 4), (f.pick(1, 4), f.pick(1, 3))
    options, sizes = f.window(x, kernel, dilates=True)
    if depthwise:
        times = f.pick(1, 2)
        inputs, y = [x, *f.weights(x, (1, *kernel, 4 * times), 3)], f.tensor((1, *sizes, 4 * times))
        return f.op("DEPTHWISE_CONV_2D", inputs, y, "DepthwiseConv2D", depthMultiplier=times, **options)
    width = 4 if f.dtype == "uint8" else f.pick(1, 2) * 2
    return f.op("CONV_2D", [x, *f.weights(x, (6, *kernel, width))], f.tensor((1, *sizes, 6)), "Conv2D", **options)


def transposed_conv(f):
    x, kernel, stride, padding = f.input(1, 4, 5, 3), f.pick(2, 4), f.pick(1, 2), f.pick(0, 1)
    shape = (1, *(n * stride + (kernel - stride) * (padding == VALID) for n in (4, 5)), 2)
    weight, bias = f.weights(x, (2, kernel, kernel, 3))
    options = {"padding": padding, "strideH": stride, "strideW": stride}
    f.op("TRANSPOSE_CONV", [f.ints(shape), weight, x, bias], f.tensor(shape), "TransposeConv", **options)


def fully_connected(f):
    x, keeps = f.input(1, 6, 5), bool(f.pick(0, 1))
    width, shape = (5, (1, 6, 40)) if keeps else (30, (1, 40))
    inputs = [x, *f.weights(x, (40, width), per_channel=f.pick(0, 1))]
    f.op("FULLY_CONNECTED", inputs, f.tensor(shape), "FullyConnected", keepNumDims=keeps)


def matmul(f):
    flips = {"adjX": bool(f.pick(0, 1)), "adjY": bool(f.pick(0, 1))}
    a, b = f.input(2, *(5, 3)[:: -1 if flips["adjX"] else 1]), f.input(1, *(3, 4)[:: -1 if flips["adjY"] else 1])
    f.op("BATCH_MATMUL", [a, b], _coarse(f, (2, 5, 4)), "BatchMatMul", **flips)


def _coarse(f, shape):
    return f.tensor(shape, scale={"float32": None, "int16": 1e-3}.get(f.dtype, 0.25))


def pool(f, kind):
    x, kernel = f.input(1, f.pick(6, 9), f.pick(6, 9), 3), (f.pick(1, 5), f.pick(2, 4))
    options, sizes = f.window(x, kernel)
    f.op(kind, [x], f.like(x, (1, *sizes, 3)), "Pool2D", filterHeight=kernel[0], filterWidth=kernel[1], **options)


def padded_pool(f):
    x = f.input(1, 5, 6, 3)
    y = f.op("PAD", [x, f.ints([[0, 0], [1, 1], [0, 2], [0, 0]])], f.like(x, (1, 7, 8, 3)), "Pad")
    options = {"padding": VALID, "strideH": 2, "strideW": 1, "filterHeight": 3, "filterWidth": 2}
    f.op("AVERAGE_POOL_2D", [y], f.like(x, (1, 3, 7, 3)), "Pool2D", **options)


def binary(f, kind):
    x, other = f.input(1, 32, 32, 4), [(1, 32, 32, 4), (1, 1, 1, 4), (4,)][f.pick(0, 2)]
    y, out = f.constant(*other) if len(other) == 1 else f.input(*other), (_coarse if kind == "MUL" else File.tensor)
    f.op(kind, [x, y], out(f, x.shape), kind.title(), fusedActivationFunction=f.pick(0, 1), potScaleInt16=False)


def unary(f, kind, options=None, **fields):
    x, grid = f.input(1, 2048), {}
    if f.dtype != "float32" and kind in ("LOGISTIC", "TANH", "SOFTMAX"):
        steps = 2**15 if f.dtype == "int16" else 128 if kind == "TANH" else 256
        grid = {"scale": 1 / steps, "zero_point": -128 if steps == 256 and f.dtype == "int8" else 0}
    f.op(kind, [x], f.like(x, x.shape) if kind == "RELU6" else f.tensor(x.shape, **grid), options, **fields)


def softmax(f):
    grid = {} if f.dtype == "float32" else {"scale": 1 / 256, "zero_point": -128 * (f.dtype == "int8")}
    x = f.input(1, 50, f.pick(2, 40), **({"scale": 10 ** f.rng.uniform(-2.5, 0)} if grid else {}))
    f.op("SOFTMAX", [x], f.tensor(x.shape, **grid), "Softmax", beta=[1.0, 0.7][f.pick(0, 1)])


def reduce(f, kind):
    x, axes, keeps = f.input(1, 5, 7, 30), [[1, 2], [-1], [2], [1, 3]][f.pick(0, 3)], bool(f.pick(0, 1))
    shape = np.zeros(x.shape).sum(tuple(axes), keepdims=keeps).shape
    y = f.like(x, shape) if kind == "REDUCE_MAX" else _coarse(f, shape) if kind == "SUM" else f.tensor(shape)
    f.op(kind, [x, f.ints(axes)], y, "Reducer", keepDims=keeps)


def resize(f, kind, options):
    x, sizes, mode = f.input(1, 5, 6, 3), (f.pick(3, 15), f.pick(4, 12)), f.pick(0, 2)
    f.op(
        kind, [x, f.ints(sizes)], f.like(x, (1, *sizes, 3)), options, alignCorners=mode == 1, halfPixelCenters=mode == 2
    )


def prelu(f):
    x = f.input(1, 9, 9, 4)
    alpha = f.tensor((1, 1, 4), scale=None if f.dtype == "float32" else 0.003, data=f.values(4, f.dtype))
    f.op("PRELU", [x, alpha], f.tensor(x.shape))


def requantise(f):
    x = f.input(1, 2048)
    f.op("QUANTIZE", [x], f.tensor(x.shape, ["int8", "int16"][f.pick(0, 1)]))


def movement(f):
    x = f.input(1, 4, 6, 8)
    y = f.op("PAD", [x, f.ints([[0, 0], [1, 2], [0, 1], [0, 0]])], f.like(x, (1, 7, 7, 8)), "Pad")
    y = f.op(
        "MIRROR_PAD",
        [y, f.ints([[0, 0], [1, 0], [2, 1], [0, 0]])],
        f.like(x, (1, 8, 10, 8)),
        "MirrorPad",
        mode=f.pick(0, 1),
    )
    a, b = f.op("SPLIT", [f.ints(3), y], [f.like(x, (1, 8, 10, 4)), f.like(x, (1, 8, 10, 4))], "Split", numSplits=2)
    y = f.op("MAXIMUM", [a, b], f.like(x, a.shape), "MaximumMinimum")
    y = f.op("CONCATENATION", [y, a], f.like(x, (1, 16, 10, 4)), "Concatenation", axis=1)
    bounds = f.ints([0, 1, 9, 0]), f.ints([1, 12, 1, 4]), f.ints([1, 2, -2, 1])
    y = f.op("STRIDED_SLICE", [y, *bounds], f.like(x, (1, 6, 4, 4)), "StridedSlice")
    y = f.op("TRANSPOSE", [y, f.ints([0, 2, 1, 3])], f.like(x, (1, 4, 6, 4)), "Transpose")
    y = f.op("SLICE", [y, f.ints([0, 1, 0, 0]), f.ints([1, -1, 5, 4])], f.like(x, (1, 3, 5, 4)), "Slice")
    f.op("RESHAPE", [y, f.ints([1, 60])], f.like(x, (1, 60)))


def shuffles(f):
    x = f.input(1, 4, 6, 8)
    y = f.op("DEPTH_TO_SPACE", [x], f.like(x, (1, 8, 12, 2)), "DepthToSpace", blockSize=2)
    y = f.op("SPACE_TO_DEPTH", [y], f.like(x, (1, 2, 3, 32)), "SpaceToDepth", blockSize=4)
    a, b = f.op("UNPACK", [y], [f.like(x, (1, 3, 32)), f.like(x, (1, 3, 32))], "Unpack", num=2, axis=1)
    f.op("PACK", [b, a], f.like(x, (1, 3, 2, 32)), "Pack", valuesCount=2, axis=2)


def dilated(f):
    x, blocks = f.input(1, 5, 7, 2), f.ints([2, 3])
    y = f.op("SPACE_TO_BATCH_ND", [x, blocks, f.ints([[1, 2], [2, 0]])], f.like(x, (6, 4, 3, 2)), "SpaceToBatchND")
    options = {"padding": VALID, "strideH": 1, "strideW": 1}
    y = f.op("CONV_2D", [y, *f.weights(y, (3, 2, 2, 2))], f.tensor((6, 3, 2, 3)), "Conv2D", **options)
    f.op("BATCH_TO_SPACE_ND", [y, blocks, f.ints([[1, 0], [0, 1]])], f.like(y, (1, 5, 5, 3)), "BatchToSpaceND")


def inverse_deviation(f):
    a, b, grid = f.input(1, 2048), f.input(1, 2048), {"scale": f.rng.uniform(0.1, 0.5), "zero_point": -128}
    y = f.op("SQUARED_DIFFERENCE", [a, b], f.tensor(a.shape, **grid), "SquaredDifference")
    f.op("RSQRT", [y], f.tensor(a.shape, scale=f.rng.uniform(0.005, 0.02), zero_point=-128))


def rescaling_concat(f):
    f.op("CONCATENATION", [f.input(1, 900), f.input(1, 700)], f.tensor((1, 1600)), "Concatenation", axis=-1)


def lstm(f):
    time_major, is_float = bool(f.pick(0, 1)), f.dtype == "float32"
    x = f.input(*((5, 2) if time_major else (2, 5)), 6)
    gates = [f.weights(x, (7, 6), per_channel=False) for _ in range(4)]
    recurrent = [f.weights(x, (7, 7), per_channel=False)[0] for _ in range(4)]
    y = f.tensor((*x.shape[:2], 7), scale=None if is_float else 0.0078)
    states = f.like(y, (2, 7)), f.tensor((2, 7), *(() if is_float else ("int16", 2.0 ** -f.pick(11, 13))))
    for state in states:
        f.graph.tensors[state.index].isVariable = True
    inputs = [
        x,
        *(w for w, _ in gates),
        *recurrent,
        *[None] * 3,
        *(b for _, b in gates),
        None,
        None,
        *states,
        *[None] * 4,
    ]
    options = {"fusedActivationFunction": 4, "cellClip": [0.0, 1.0][f.pick(0, 1)], "timeMajor": time_major}
    f.op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, y, "UnidirectionalSequenceLSTM", **options)


ALL, NOT_UINT8, BYTES = ("float32", "int8", "int16", "uint8"), ("float32", "int8", "int16"), ("float32", "int8")
CASES = {
    "conv": (conv, ALL),
    "depthwise": (lambda f: conv(f, depthwise=True), ALL),
    "transposed_conv": (transposed_conv, NOT_UINT8),
    "fully_connected": (fully_connected, ALL),
    "matmul": (matmul, NOT_UINT8),
    "average_pool": (lambda f: pool(f, "AVERAGE_POOL_2D"), ALL),
    "padded_pool": (padded_pool, BYTES),
    "max_pool": (lambda f: pool(f, "MAX_POOL_2D"), ALL),
    "add": (lambda f: binary(f, "ADD"), ALL),
    "sub": (lambda f: binary(f, "SUB"), NOT_UINT8),
    "mul": (lambda f: binary(f, "MUL"), ALL),
    "sigmoid": (lambda f: unary(f, "LOGISTIC"), ALL),
    "tanh": (lambda f: unary(f, "TANH"), ALL),
    "relu": (lambda f: unary(f, "RELU"), NOT_UINT8),
    "relu6": (lambda f: unary(f, "RELU6"), NOT_UINT8),
    "hard_swish": (lambda f: unary(f, "HARD_SWISH"), (*BYTES, "uint8")),
    "leaky_relu": (lambda f: unary(f, "LEAKY_RELU", "LeakyRelu", alpha=f.rng.uniform(0.01, 0.4)), BYTES),
    "prelu": (prelu, BYTES),
    "softmax": (softmax, (*BYTES, "uint8")),
    "mean": (lambda f: reduce(f, "MEAN"), ALL),
    "sum": (lambda f: reduce(f, "SUM"), NOT_UINT8),
    "reduce_max": (lambda f: reduce(f, "REDUCE_MAX"), BYTES),
    "bilinear": (lambda f: resize(f, "RESIZE_BILINEAR", "ResizeBilinear"), BYTES),
    "nearest": (lambda f: resize(f, "RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"), NOT_UINT8),
    "requantise": (requantise, ("int8", "int16")),
    "movement": (movement, BYTES),
    "shuffles": (shuffles, BYTES),
    "elu": (lambda f: unary(f, "ELU"), BYTES),
    "abs": (lambda f: unary(f, "ABS"), BYTES),
    "inverse_deviation": (inverse_deviation, ("int8",)),
    "rescaling_concat": (rescaling_concat, ("uint8",)),
    "dilated": (dilated, BYTES),
    "lstm": (lstm, BYTES),
}


def made(case, dtype, seed, ties=False):
    file = File(dtype, seed, ties)
    CASES[case][0](file)
    return file


def imported(file):
    return torch_tpu.from_tflite(io.BytesIO(file.packed()))


def real(stored, file):
    pairs = zip(stored, file.inputs, strict=True)
    return [torch.from_numpy(((x.astype("f4") - port.zero_point) * port.scale).astype("f4")) for x, port in pairs]


def classifier(dtype="int8"):
    file = File(dtype)
    y = conv(file)
    y = file.op("ADD", [y, file.op("RELU", [y], file.tensor(y.shape))], file.tensor(y.shape), "Add")
    y = file.op("FULLY_CONNECTED", [y, *file.weights(y, (5, np.prod(y.shape)))], file.tensor((1, 5)), "FullyConnected")
    grid = {} if dtype == "float32" else {"scale": 1 / 256, "zero_point": -128}
    file.op("SOFTMAX", [y], file.tensor(y.shape, **grid), "Softmax", beta=1.0)
    return file


def survives_damage(seed):
    """Damages a file. It must be refused with a TpuError, or else run."""
    rng = np.random.default_rng(seed)
    case = list(CASES)[seed % len(CASES)]
    content = bytearray(made(case, rng.choice(CASES[case][1]), seed).packed())
    for at in rng.integers(0, len(content) - 4, rng.integers(1, 4)):
        if rng.random() < 0.5:
            content[at] = rng.choice([0, 1, 2, 255, rng.integers(256)])
        else:
            content[at - at % 4 : at - at % 4 + 4] = np.int32(rng.choice([0, 1, 3, -1, 64, 2**20, 2**31 - 1])).tobytes()
    try:
        model = torch_tpu.from_tflite(io.BytesIO(content[: rng.integers(len(content))] if seed % 19 == 0 else content))
    except torch_tpu.TpuError:
        return False
    if max(map(np.prod, model.input_shapes)) < 2**16:
        model(
            *(
                torch.zeros(shape, dtype=dtype)
                for shape, dtype in zip(model.input_shapes, model.input_dtypes, strict=True)
            )
        )
    return True
