"""Programs with TFLite's arithmetic: close to eager, and equal to both files' runtimes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import torch_tpu
from tests.harness import Model, assert_device_equals_reference, calibrated, small_cnn, without_dynamo
from tests.tflite import files, runtimes
from tests.tflite.files import imported, real
from tests.tflite.models import random_model
from tests.tflite.runtimes import assert_files_equal_device, operators_in
from torch_tpu import Target, TpuError

FORMATS = ("tflite", "tosa") if runtimes.TOSA_MODEL else ("tflite",)
NOT_WRITTEN = {"lstm", "elu", "abs", "inverse_deviation", "rescaling_concat"}
needs_tosa = pytest.mark.skipif(not runtimes.TOSA_MODEL, reason="tosa_reference_model is not on the PATH")


def program_of(model, *inputs, target="ethos-u55", precision="int8", **options):
    options |= {"target": target, "precision": precision, "fallback": "error"}
    return torch_tpu.export(calibrated(model, *inputs, compiler=without_dynamo, **options), *inputs)


def checked(model, x, folder, formats=FORMATS, most_error=0.05, **options):
    """Returns the operators of its .tflite file."""
    program = program_of(model, x, **options)
    with torch.no_grad():
        assert (program(x) - model(x)).norm() <= most_error * model(x).norm()
    assert_device_equals_reference(program, x)
    assert_files_equal_device(program, [1.2 * x], folder, formats)
    return operators_in((folder / "model.tflite").read_bytes()) if "tflite" in formats else []


@pytest.mark.parametrize("seed", range(24))
def test_random_models(seed, tmp_path):
    model, x, options = random_model(seed)
    checked(model, x, tmp_path, most_error=0.12, **options)


@pytest.mark.parametrize(
    ("layer", "operators"),
    [
        (nn.Sigmoid(), ["LOGISTIC"]),
        (nn.Tanh(), ["TANH"]),
        (nn.SiLU(), ["LOGISTIC", "MUL"]),
        (nn.Hardswish(), ["HARD_SWISH"]),
        (Model(lambda m, x: x * functional.relu6(x + 3) / 6), ["HARD_SWISH"]),
        (nn.Hardsigmoid(), ["DEPTHWISE_CONV_2D"]),
        (nn.LeakyReLU(0.2), ["LEAKY_RELU"]),
        (Model(lambda m, x: torch.tanh(2 * x) * x), ["DEPTHWISE_CONV_2D", "TANH", "MUL"]),
        (nn.Upsample(scale_factor=2), ["RESIZE_NEAREST_NEIGHBOR"]),
        (nn.Upsample(scale_factor=2, mode="bilinear"), ["RESIZE_BILINEAR"]),
        (nn.Upsample(scale_factor=2, mode="bicubic"), ["TRANSPOSE", "CONV_2D", "TRANSPOSE"] * 2),
        (nn.AvgPool2d(3, 1, 1, count_include_pad=False), ["AVERAGE_POOL_2D"]),
        (nn.AdaptiveAvgPool2d(1), ["MEAN"]),
        (nn.Conv2d(4, 4, 4, padding="same"), ["CONV_2D"]),
        (nn.Conv2d(4, 8, 3, 2, 1, groups=2), ["PAD", "CONV_2D"]),
        (nn.Sequential(nn.Flatten(), nn.ReLU(), nn.Linear(256, 3)), ["CONV_2D"]),
        (nn.Softmax(1), ["SOFTMAX"]),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_a_layer_is_the_operators_that_one_would_write(layer, operators, tmp_path):
    found = checked(nn.Sequential(nn.Conv2d(3, 4, 1), layer).eval(), 3 * torch.randn(1, 3, 8, 8), tmp_path)
    assert [kind for kind in found[1:] if kind != "RESHAPE"] == operators


@pytest.mark.parametrize("layer", [nn.Sigmoid(), nn.Tanh(), nn.SiLU(), nn.Hardswish(), nn.LeakyReLU(0.1)])
def test_activations_in_16_bits(layer, tmp_path):
    checked(layer.eval(), torch.linspace(-12, 12, 4096)[None], tmp_path, most_error=1e-3, precision="int16")


@needs_tosa
@pytest.mark.parametrize("precision", ["int8", "int16"])
def test_any_other_table_is_for_tosa_alone(precision, tmp_path):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.GELU()).eval(), torch.randn(64, 8)
    checked(model, x, tmp_path, ["tosa"], precision=precision)
    with pytest.raises(TpuError, match=r"gelu.*to_tosa"):
        program_of(model, x, precision=precision).to_tflite(tmp_path / "gelu.tflite")
    assert not (tmp_path / "gelu.tflite").exists()


def test_a_recurrent_layer_is_unrolled(tmp_path):
    checked(Model(lambda m, x: m.rnn(x)[0], rnn=nn.GRU(4, 6)), torch.randn(3, 32, 4), tmp_path)


def test_argmax_several_ports_and_pixels(tmp_path):
    model = Model(lambda m, x, y: (z := m.conv(x) + y, z, z.argmax(1), y), conv=nn.Conv2d(3, 4, 3))
    x, y = torch.rand(1, 3, 6, 6), torch.randn(1, 4, 4, 4)
    compiled = calibrated(model, x, y, target="ethos-u85", precision="int8")
    program = torch_tpu.export(compiled, x, y, pixel_input={"mean": 0.0, "std": 1.0, "layout": "nhwc"})
    assert_files_equal_device(program, [(x * 255).permute(0, 2, 3, 1).byte(), y], tmp_path, FORMATS)


def test_a_dead_channel_keeps_its_bias(tmp_path):
    layer = nn.Linear(8, 4).eval()
    layer.weight.data[0] *= 1e-12
    layer.bias.data[0] = 1.0
    checked(layer, torch.randn(32, 8), tmp_path, most_error=0.02)


def test_scales_for_each_channel_stay_between_convolutions(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 8, 1, bias=False), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8)).eval()
    gains = torch.logspace(-2, 1, 8).view(-1, 1, 1, 1)
    model[0].weight.data *= gains
    model[2].weight.data /= gains
    x = torch.randn(8, 3, 16, 16)
    assert program_of(model, x).ops[0].output.type.per_channel
    checked(model, x, tmp_path)


def test_a_state_becomes_two_more_ports(tmp_path):
    def step(m, x):
        m.h = torch.tanh(m.cell(x) + m.h)
        return m.head(m.h)

    model, x = Model(step, cell=nn.Linear(4, 6), head=nn.Linear(6, 2)), torch.randn(1, 4)
    model.register_buffer("h", torch.full((1, 6), 0.5))
    program = torch_tpu.export(calibrated(model, x, target="ethos-u55"), x)
    assert_files_equal_device(program, [x], tmp_path, FORMATS)
    file = runtimes.unpacked((tmp_path / "model.tflite").read_bytes())
    (_, old), (_, new), tensors = file.signatureDefs[0].inputs, file.signatureDefs[0].outputs, file.subgraphs[0].tensors
    assert (old.name, new.name) == (b"h", b"h.next")
    grids = (tensors[port.tensorIndex].quantization for port in (old, new))
    assert len({(grid.scale[0], grid.zeroPoint[0]) for grid in grids}) == 1


def test_a_file_has_names_aligned_buffers_and_no_cpu_op_under_vela(tmp_path):
    x = torch.randn(1, 3, 16, 16)
    program_of(nn.Sequential(small_cnn(), nn.Softmax(1)).eval(), x).save(tmp_path / "saved.tpu")
    program = torch_tpu.load(tmp_path / "saved.tpu")
    content = program.to_tflite(tmp_path / "model.tflite").read_bytes()
    file, start = runtimes.unpacked(content), np.frombuffer(content, np.uint8).ctypes.data
    assert all((buffer.data.ctypes.data - start) % 16 == 0 for buffer in file.buffers[1:])
    assert list(file.subgraphs[0].tensors[file.subgraphs[0].inputs[0]].shape) == [1, 16, 16, 3]
    given, expected = runtimes.file_ports(program, [x.numpy()])
    np.testing.assert_array_equal(runtimes.in_litert(content, given)[0], expected[0])
    assert runtimes.in_vela(tmp_path / "model.tflite")["cpu_ops"] == []
    assert runtimes.in_vela(program.to_tosa(tmp_path / "model.tosa"))["cpu_ops"] == []
    named = torch_tpu.export(calibrated(small_cnn(), x, target="ethos-u55"), x).to_tflite(tmp_path / "named.tflite")
    assert {b"stem.0", b"block.0", b"head"} <= {
        t.name for t in runtimes.unpacked(named.read_bytes()).subgraphs[0].tensors
    }


@pytest.mark.parametrize("case", sorted(files.CASES.keys() - NOT_WRITTEN))
def test_an_imported_layer_is_written_with_the_same_integers(case, tmp_path):
    file = files.made(case, "int8", 1)
    inputs = real(file.samples(), file)
    program = torch_tpu.export(without_dynamo(imported(file), target="ethos-u55", fallback="error"), *inputs)
    assert_files_equal_device(program, inputs, tmp_path, FORMATS)


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (nn.LayerNorm(8), "variance"),
        (Model(lambda m, x: x / (2 + x.sigmoid() + x.flip(0).sigmoid())), "divides"),
        (Model(lambda m, x: torch.where(x > x.flip(0), x, x.flip(1))), "booleans"),
        (nn.Sequential(nn.Unflatten(1, (1, 2, 2, 2)), nn.Conv3d(1, 1, 2)), "three axes"),
    ],
)
def test_what_the_format_cannot_say_is_refused_by_layer(layer, cause):
    x = torch.randn(4, 8)
    with pytest.raises(TpuError, match=rf"^last.*{cause}.*cut_at"):
        calibrated(Model(lambda m, x: m.last(m.first(x)), first=nn.Linear(8, 8), last=layer), x, target="ethos-u55")(x)


def test_so_is_an_operator_that_the_chip_lacks():
    target = replace(Target.preset("ethos-u55"), ops=("CONV_2D", "RESHAPE"))
    with pytest.raises(TpuError, match="needs LOGISTIC"):
        program_of(nn.Sequential(nn.Linear(4, 4), nn.Sigmoid()).eval(), torch.randn(8, 4), target=target)


@pytest.mark.parametrize("method", ["to_tflite", "to_tosa"])
def test_other_integers_are_never_written(method, tmp_path):
    with pytest.raises(TpuError, match=r'"target": "ethos-u55"'):
        getattr(program_of(nn.Linear(4, 4).eval(), torch.randn(8, 4), target="edge"), method)(tmp_path / "native")
    for case, dtype in (("lstm", "int8"), ("average_pool", "uint8")):
        file = files.made(case, dtype, 0)
        program = torch_tpu.export(without_dynamo(imported(file), target="ethos-u55"), *real(file.samples(), file))
        with pytest.raises(TpuError, match="cannot be written"):
            getattr(program, method)(tmp_path / case)
    assert not list(tmp_path.iterdir())
