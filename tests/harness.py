"""Compiles a model, checks where it ran, and holds it to eager and to the reference."""

import operator

import numpy as np
import torch
from torch import fx, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import torch_tpu
from torch_tpu.backend import entry
from torch_tpu.backend.dynamo import Compilation, Region
from torch_tpu.compiler.options import parse_options
from torch_tpu.device_sim import reference
from torch_tpu.device_sim.device import Device


class Model(nn.Module):
    """A function of named layers, as a module in eval mode whose BatchNorms are far from the identity."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)
        randomised(self)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def randomised(model):
    """A fresh BatchNorm is nearly the identity, which would hide every folding fault."""
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._NormBase) and layer.running_mean is not None:
            layer.running_mean.normal_(0, 0.5)
            layer.running_var.uniform_(0.5, 2)
        if "Norm" in type(layer).__name__ and getattr(layer, "weight", None) is not None:
            layer.weight.data.uniform_(0.5, 1.5).mul_(torch.randn_like(layer.weight).sign())
            if getattr(layer, "bias", None) is not None:
                layer.bias.data.normal_(0, 0.5)
    return model.eval()


def small_cnn(width=8):
    def forward(m, x):
        x = m.stem(x)
        return m.head(torch.relu(x + m.block(x)).mean((2, 3)))

    stem = nn.Sequential(nn.Conv2d(3, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
    block = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width))
    return Model(forward, stem=stem, block=block, head=nn.Linear(width, 10))


def tpu(model, **options):
    return torch.compile(model, backend="tpu", options=options)


def without_dynamo(model, **options):
    """As `tpu`, for sweeps: Dynamo takes longer than all the rest. The backend gets the whole model as one node."""
    runners = {}

    def run(*inputs):
        if not runners:
            leaves, runners["nesting"] = tree_flatten(model(*clones(inputs)))
            graph = fx.Graph()
            given = tuple(graph.placeholder(f"x{number}") for number in range(len(inputs)))
            results = graph.call_function(lambda *values: tree_leaves(model(*values)), given)
            graph.output([graph.call_function(operator.getitem, (results, n)) for n in range(len(leaves))])
            runners["run"] = entry.backend(fx.GraphModule(nn.Module(), graph), [])
        return tree_unflatten(runners["run"](*inputs), runners["nesting"])

    return entry._wrap(parse_options(options), Compilation(lambda *inputs: model(*inputs), run, Region(), None))


def clones(inputs):
    return [x.clone() if isinstance(x, torch.Tensor) else x for x in inputs]


def calibrated(model, *inputs, method="minmax", compiler=tpu, **options):
    compiled = compiler(model, **options)
    with torch_tpu.calibrate(compiled, method=method):
        compiled(*clones(inputs))
    return compiled


def on_device(model, *inputs, precision="int8", compiler=tpu, **options):
    """The model compiled with no host op allowed, and calibrated on these inputs if it needs to be."""
    if precision in ("f32", "bf16", "f16"):
        return compiler(model, precision=precision, fallback="error", **options)
    return calibrated(model, *inputs, compiler=compiler, precision=precision, fallback="error", **options)


# The greatest error that each precision may have, as a share of the largest expected value.
TOLERANCE = {"f32": 2e-5, "f16": 1e-2, "bf16": 5e-2, "int16": 2e-2, "int8": 5e-2, "w4a8": 0.3}


def assert_near(actual, expected, tolerance):
    for got, want in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if want.is_floating_point():
            largest = want.nan_to_num(0, 0, 0).abs().max().item() if want.numel() else 0
            torch.testing.assert_close(got, want, rtol=0, atol=tolerance * largest + 1e-7, equal_nan=True)
        else:
            assert (got != want).double().mean() <= (tolerance if tolerance > 1e-3 else 0)


def assert_device_equals_reference(program, *inputs):
    """In checked mode, for a program of integer ops."""
    arrays = program._bind(inputs, {})[0]
    executable = program._executable
    results = Device(executable).run(arrays, checked=True)
    for got, want in zip(results, reference.run(executable.graph, arrays), strict=True):
        np.testing.assert_array_equal(got, want)


def check(model, *inputs, precision="int8", tolerance=None, **options):
    """Holds the model to eager, all on the device. Returns its program."""
    compiled = on_device(model, *inputs, precision=precision, **options)
    with torch.no_grad():
        assert_near(compiled(*clones(inputs)), model(*clones(inputs)), tolerance or TOLERANCE[precision])
    program = torch_tpu.export(compiled, *inputs)
    if not any(op.inputs[0].dtype.is_float and op.kind != "convert" for op in program.ops):
        assert_device_equals_reference(program, *inputs)
    return program


def kinds(program):
    return [op.kind for op in program.ops]
