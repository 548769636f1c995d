"""Models from torchao run with their own scales, or are refused in clear words."""

import pytest
import torch
from torch import nn

import torch_tpu
from tests.harness import Model, assert_near, small_cnn, without_dynamo
from tests.importers.on_device import integer_program, on_device, require_within_a_step
from torch_tpu import TpuError

ao = pytest.importorskip("torchao.quantization")
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e  # noqa: E402
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86  # noqa: E402
from torchao.quantization.qat import QATConfig  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:torch_tpu")
decomposed = torch.ops.quantized_decomposed


def from_pt2e(model, x, fold=True, **config):
    quantiser = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config(**config))
    prepared = prepare_pt2e(torch.export.export(model, (x,)).module(), quantiser)
    prepared(x)
    return convert_pt2e(prepared, fold_quantize=fold)


def three_layers():
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8)).eval()


@pytest.mark.parametrize("fold", [True, False])
def test_a_model_from_convert_pt2e_is_one_program_with_no_calibration(fold):
    x = torch.randn(40, 64)
    model = from_pt2e(three_layers(), x, fold)
    compiled = on_device(model)
    assert_near(compiled(x), model(x), 2e-3)
    assert [op.kind for op in integer_program(compiled, x).ops] == ["conv"] * 3
    assert torch_tpu.explain(compiled, x).precisions == dict.fromkeys("024", "int8")


def test_a_residual_network_from_convert_pt2e_needs_no_calibration():
    x = torch.randn(8, 3, 8, 8)
    model = from_pt2e(small_cnn(), x)
    compiled = on_device(model)
    assert_near(compiled(x), model(x), 1e-2)
    integer_program(compiled, x)


def test_dynamic_scales_from_convert_pt2e_are_refused():
    x = torch.randn(4, 64)
    with pytest.raises(TpuError, match="dynamic quantisation"):
        on_device(from_pt2e(three_layers(), x, is_dynamic=True))(x)


def test_integers_go_in_and_out_of_a_model():
    def forward(integers):
        x = decomposed.dequantize_per_tensor(integers, 0.1, 3, -128, 127, torch.int8)
        q = decomposed.quantize_per_tensor(x.relu(), 0.07, 5, 0, 255, torch.uint8)
        return q, decomposed.dequantize_per_tensor(q.flip(0), 0.25, 1, 0, 255, torch.uint8)

    integers = torch.arange(-128, 128).to(torch.int8)
    found, expected = without_dynamo(forward, fallback="error")(integers), forward(integers)
    assert torch.equal(found[0], expected[0]) and torch.equal(found[1], expected[1])


def test_a_dequantised_tensor_that_is_written_to_leaves_its_siblings_alone():
    def forward(x):
        grid = 0.05, 0, -128, 127, torch.int8
        q = decomposed.quantize_per_tensor(x, *grid)
        return decomposed.dequantize_per_tensor(q, *grid).relu_(), decomposed.dequantize_per_tensor(q, *grid)

    x = torch.randn(100)
    require_within_a_step(without_dynamo(forward, fallback="error")(x), forward(x))


def stored_weights(compiled, x):
    return [op.weight.data for op in torch_tpu.export(compiled, x).ops if op.kind == "conv"]


@pytest.mark.parametrize(
    ("config", "precision"),
    [(ao.Int8WeightOnlyConfig(), "int8"), (ao.IntxWeightOnlyConfig(weight_dtype=torch.int4), "w4a8")],
)
def test_weight_only_layers_keep_their_integers(config, precision):
    model, x = three_layers(), torch.randn(200, 64)
    ao.quantize_(model, config)
    compiled = on_device(model, precision="int8")
    with torch_tpu.calibrate(compiled):
        compiled(x)
    assert_near(compiled(x), model(x), 3e-2)
    for stored, layer in zip(stored_weights(compiled, x), model[::2], strict=True):
        assert torch.equal(torch.tensor(stored).long(), layer.weight.qdata.long())
    assert torch_tpu.explain(compiled, x).precisions == dict.fromkeys("024", precision)


def test_weight_only_layers_run_uncalibrated_and_follow_new_weights():
    model, other, x = three_layers(), three_layers(), torch.randn(4, 64)
    for each in (model, other):
        ao.quantize_(each, ao.Int8WeightOnlyConfig())
    compiled = on_device(model, precision="f32")
    assert_near(compiled(x), model(x), 1e-5)
    model[0].weight.copy_(other[0].weight)
    assert_near(compiled(x), model(x), 1e-5)


def test_static_input_scales_are_kept():
    model, x = nn.Sequential(nn.Linear(64, 8)).eval(), torch.randn(20, 64)
    ao.quantize_(model, ao.Int8StaticActivationInt8WeightConfig(torch.tensor([[0.02]]), granularity=ao.PerTensor()))
    compiled = on_device(model)
    assert_near(compiled(x), model(x), 1e-4)
    integer_program(compiled, x)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)), "4-bit values have a scale for each group of 32"),
        (ao.Int8DynamicActivationInt8WeightConfig(), "dynamic quantisation"),
        (ao.Int8DynamicActivationIntxWeightConfig(), "dynamic quantisation"),
        (ao.Float8WeightOnlyConfig(), "it is quantised to torchao's Float8Tensor"),
        (QATConfig(ao.IntxWeightOnlyConfig(), step="prepare"), "Convert the model first"),
    ],
)
def test_a_scheme_that_cannot_be_kept_says_so(config, words):
    model = three_layers()
    ao.quantize_(model, config)
    with pytest.raises(TpuError, match=f"^0.*{words}"):
        on_device(model)(torch.randn(2, 64))


@pytest.mark.parametrize("size", [16, 64])
def test_groups_in_a_graph_are_kept_only_as_whole_rows(size):
    integers, scales = torch.randint(-8, 8, (8, 64), dtype=torch.int8), torch.rand(8, 64 // size) + 0.1

    def forward(m, x):
        return x @ torch.ops.torchao.dequantize_affine(integers, [1, size], scales, None, torch.int8, -8, 7).T

    model, x = Model(forward), torch.randn(4, 64)
    compiled = without_dynamo(model, precision="f32", fallback="error")
    if size == 64:
        assert_near(compiled(x), model(x), 1e-5)
    else:
        with pytest.raises(TpuError, match="a scale for each group of 16"):
            compiled(x)
