"""Calling a `Program`."""

import copy
import dataclasses
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch

from tests.graph_maker import GraphMaker
from tests.planned import planned_cnn
from torch_tpu.device_sim import reference
from torch_tpu.ir import nesting
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.graph import Graph
from torch_tpu.ir.target import Target
from torch_tpu.ir.tensors import BOOL, F32, INDEX
from torch_tpu.lowering.planning import plan
from torch_tpu.program import Program, load

X = torch.randn(1, 3, 12, 12, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def program():
    return Program(planned_cnn())


@pytest.mark.parametrize(
    "x",
    [
        X,
        X.to(memory_format=torch.channels_last),
        X.repeat(1, 1, 2, 2)[..., 1::2, ::2],
        X[:, :1].expand(1, 3, 12, 12),
        X.clone().requires_grad_(),
        torch.complex(X, X).conj().imag,
    ],
)
def test_tensors_of_any_strides(program, x):
    (expected,) = reference.run(planned_cnn().graph, [np.float32(x.tolist())])
    assert torch.equal(program(x), torch.from_numpy(expected)) and torch.equal(program(image=x), program(x))


def test_arrays_give_arrays(program):
    x = X.numpy()
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for same in (x, x.astype(">f4"), np.asfortranarray(x), x[..., ::-1].copy()[..., ::-1], unaligned):
        result = program(same)
        assert type(result) is np.ndarray and np.array_equal(result, program(X).numpy())


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((), "got no image"),
        ((X, X), "got 2 positional"),
        ((X[0],), r"shape \[3, 12, 12\].*\[1, 3, 12, 12\]"),
        ((X.double(),), r"float64.*\.to\(torch.float32\)"),
        ((X.numpy().astype(np.uint8),), "uint8.*astype"),
        ((X.tolist(),), "is a list"),
        ((X.to("meta"),), "meta"),
        ((X.to_sparse(),), "sparse"),
        ((X * torch.nan,), "NaN"),
    ],
)
def test_wrong_inputs_are_explained(program, args, message):
    with pytest.raises(TpuError, match=message):
        program(*args)


@pytest.mark.parametrize(
    ("kind", "dtype"), [(F32, "bfloat16"), (F32, "float16"), (F32, "float64"), (BOOL, "bool"), (INDEX, "int64")]
)
@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_results_have_their_ports_dtype(kind, dtype, shape):
    maker = GraphMaker()
    maker.input(shape or (1,), kind, dtype)
    ports = (dataclasses.replace(maker.inputs[0], shape=shape),)
    identity = Program(plan(Graph(ports, (), ports), Target.preset("tiny")))
    x = torch.full(shape, 1.5).to(getattr(torch, dtype))
    torch.testing.assert_close(identity(x), x, rtol=0, atol=0)
    array = np.full(shape, 1.5).astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    assert identity(array).dtype == array.dtype and np.array_equal(identity(array), array)


def test_integer_ports_give_their_scales(program):
    integer = Program(planned_cnn(dtype="uint8"))
    assert integer.inputs == (("image", (1, 3, 12, 12), "uint8", 1 / 40, 120, 1),)
    pixels = (X * 40).round().add(120).clamp(0, 255).byte()
    assert torch.equal(integer(pixels), torch.from_numpy(reference.run(integer._executable.graph, [pixels.numpy()])[0]))
    assert repr(program) == "<Program (image: float32[1, 3, 12, 12]) -> (logits: float32[1, 10]), 8 ops on tiny>"


def test_a_loaded_or_copied_program_keeps_its_calling_convention(tmp_path, program):
    call = nesting.flatten_call((), {"batch": {"pixels": X}, "train": False})
    nested = Program(planned_cnn(), input_spec=call.spec, output_spec=nesting.flatten({"scores": [X], "n": 1}).spec)
    nested(X)
    nested.save(tmp_path / "p.tpu")
    for other in (load(tmp_path / "p.tpu"), copy.deepcopy(nested)):
        result = other(batch={"pixels": X}, train=False)
        assert result["n"] == 1 and torch.equal(result["scores"][0], program(X))


def test_loading_and_running_need_no_torch(tmp_path, program):
    program.save(tmp_path / "p.tpu")
    code = (
        "import sys, numpy; from torch_tpu.program import load;"
        "print(load(sys.argv[1])(numpy.zeros((1, 3, 12, 12), 'f')).shape, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "p.tpu"], text=True) == "(1, 10) False\n"
