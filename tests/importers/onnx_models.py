"""Ways to make ONNX files in tests, to run them in ONNX Runtime, and to see what Dynamo captures of them."""

import warnings

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper
from onnxruntime import quantization
from torch import nn


def save(folder, nodes, inputs, outputs=("y",), constants=None, opset=18, functions=()):
    """`inputs` maps each name to an example array, or to a shape of floats."""
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(spec.dtype), spec.shape)
        if isinstance(spec, np.ndarray)
        else helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, spec)
        for name, spec in inputs.items()
    ]
    stored = [numpy_helper.from_array(as_array(value), name) for name, value in (constants or {}).items()]
    graph = helper.make_graph(nodes, "test", ports, [onnx.ValueInfoProto(name=name) for name in outputs], stored)
    domains = {node.domain for node in nodes} - {""}
    opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10, functions=functions), folder / "model.onnx")
    return folder / "model.onnx"


def as_array(value):
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype == np.float64 else array


def node(op, inputs, outputs="y", **attributes):
    return helper.make_node(op, [name.strip("_") for name in inputs.split()], outputs.split(), **attributes)


def export(model, args, path, *, dynamo=False, opset=None, dynamic=(0,)):
    """Exports with the axes `dynamic` of every input left symbolic."""
    names = [f"x{index}" for index in range(len(args))]
    if dynamo:
        sizes = {"dynamic_shapes": [dict.fromkeys(dynamic, torch.export.Dim.DYNAMIC) for _ in args], "verbose": False}
    else:
        sizes = {"dynamic_axes": {name: {axis: f"size{axis}" for axis in dynamic} for name in names}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model.eval(), args, path, input_names=names, opset_version=opset, dynamo=dynamo, **sizes)
    return path


def run_runtime(path, *args):
    """Runs the file as it is written: ONNX Runtime's fused u8 × s8 kernels saturate on some CPUs."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(path, options)
    results = session.run(None, {port.name: np.asarray(x) for port, x in zip(session.get_inputs(), args, strict=True)})
    return torch.from_numpy(results[0]) if len(results) == 1 else tuple(map(torch.from_numpy, results))


def quantise(path, batches, **options):
    class Reader(quantization.CalibrationDataReader):
        feeds = iter([{"x0": batch.numpy()} for batch in batches])

        def get_next(self):
            return next(self.feeds, None)

    quantised = path.with_name("quantised.onnx")
    quantization.quantize_static(path, quantised, Reader(), **options)
    return quantised


def traced(module):
    """The module under Dynamo with no graph break allowed, and the list that its graphs go to."""
    torch._dynamo.reset()
    graphs = []
    return torch.compile(module, backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=True), graphs


def calls(graph):
    return [
        getattr(n.target, "__name__", n.target).removesuffix(".default") for n in graph.graph.nodes if "call" in n.op
    ]


class SmallNet(nn.Module):
    """A residual CNN with a concatenation and a gate. Its pool is odd, so that no average is a tie between steps."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
        self.body = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=2), nn.LeakyReLU(0.1))
        self.gate = nn.Sequential(nn.Conv2d(8, 8, 1), nn.Sigmoid())
        self.head = nn.Sequential(nn.AvgPool2d(3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))
        self.stem[1].running_mean.normal_(std=0.3)
        self.stem[1].running_var.uniform_(0.5, 2)

    def forward(self, x):
        x = self.stem(x)
        return self.head(torch.cat([x + self.body(x), x * self.gate(x)], 1))
