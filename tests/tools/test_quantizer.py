"""A model trained with the Quantizer compiles, uncalibrated, to the ops and types that calibration would give."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torch_tpu
from tests.harness import Model, assert_near, calibrated
from tests.importers.on_device import integer_program, on_device
from torch_tpu import TpuError

pt2e = pytest.importorskip("torchao.quantization.pt2e")
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e  # noqa: E402

from torch_tpu.tools.quantizer import Quantizer  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:torch_tpu")


def branching():
    def forward(m, x):
        x = F.max_pool2d(m.stem(x), 2)
        x = torch.cat([torch.relu(x + m.depthwise(x)), F.hardswish(m.side(x)), x], 1)
        return m.head(F.dropout(torch.sigmoid(m.up(x)).mean((2, 3)), 0.1, m.training))

    stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU6(inplace=True))
    layers = {"depthwise": nn.Conv2d(8, 8, 3, padding=1, groups=8), "side": nn.Conv2d(8, 4, 1)}
    return Model(forward, stem=stem, **layers, up=nn.ConvTranspose2d(20, 6, 2, 2), head=nn.Linear(6, 5))


def quantised(model, x, **arguments):
    prepared = prepare_pt2e(torch.export.export(copy.deepcopy(model), (x,)).module(), Quantizer(**arguments))
    prepared(x)
    return convert_pt2e(prepared)


def types(program):
    """Each op that computes, with its storages."""
    computing = (op for op in program.ops if not op.copies)
    return [(op.kind, *(x.dtype.value for x in (*op.inputs, op.matrix or op.output, op.output))) for op in computing]


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "w4a8", "overrides": {"head": "int8"}},
        {"overrides": {"depthwise": "int16"}},
    ],
)
def test_it_gives_the_types_of_calibration_and_no_more_ops(options):
    model, x = branching(), torch.randn(8, 3, 8, 8)
    converted = quantised(model, x, **options)
    compiled = on_device(converted)
    assert_near(compiled(x), converted(x), 3e-3)
    assert torch_tpu.explain(compiled, x).gaps == []
    usual = calibrated(model, x, equalise=False, **{"precision": "int8", **options})
    found, wanted = types(integer_program(compiled, x)), types(torch_tpu.export(usual, x))
    requantising = [op for op in wanted if op[0] == "weighted_sum" and len(op) == 4]  # sharing a grid may spare these
    assert [op for op in found if op not in requantising] == [op for op in wanted if op not in requantising]
    assert len(found) <= len(wanted)


def test_training_ends_with_four_bit_weights_and_the_trained_outputs():
    block = [nn.Conv2d(3, 8, 3, bias=False), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8), nn.ReLU()]
    model, x = nn.Sequential(*block, nn.Dropout(), nn.Flatten(), nn.Linear(128, 4)), torch.randn(16, 3, 8, 8)
    exported = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]).module()
    prepared = prepare_qat_pt2e(exported, Quantizer(precision="w4a8"))
    optimiser = torch.optim.SGD(prepared.parameters(), 0.01)
    for _ in range(3):
        optimiser.zero_grad()
        prepared(x).square().mean().backward()
        optimiser.step()
    converted = pt2e.move_exported_model_to_eval(convert_pt2e(prepared))
    compiled = on_device(converted)
    program = integer_program(compiled, x[:5])
    assert [(op[0], op[2]) for op in types(program)] == [("conv", "i4")] * 3
    assert_near(compiled(x[:5]), converted(x[:5]), 3e-3)


def test_batch_norm_in_train_mode_counts_as_folded_and_keeps_its_statistics():
    """torchao takes half a minute to rewrite a BatchNorm for training, so only the example goes on to that."""
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 2, 1))
    graph = Quantizer().annotate(torch.export.export(model, (torch.randn(2, 3, 8, 8),)).module()).graph
    rounded = [
        node.name for node in graph.nodes if getattr(node.meta.get("quantization_annotation"), "output_qspec", 0)
    ]
    assert rounded == ["input_1", "relu"]
    assert model[1].num_batches_tracked == 0 and not model[1].running_mean.any()


def test_a_transformer_block_needs_no_calibration():
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True)
    model, ids = nn.Sequential(nn.Embedding(30, 16), layer, nn.Linear(16, 3)).eval(), torch.randint(30, (4, 6))
    converted = quantised(model, ids)
    compiled = on_device(converted)
    assert_near(compiled(ids), converted(ids), 2e-2)
    assert torch_tpu.explain(compiled, ids).gaps == []
    precisions = torch_tpu.explain(compiled, ids).precisions
    assert (precisions["1.linear1"], precisions["1.linear2"], precisions["1.norm1"]) == ("int8", "int8", "int16")
    integer_program(compiled, ids)


def test_grids_that_tflite_fixes_or_shares_are_the_ones_trained():
    layers = nn.Conv2d(3, 4, 3), nn.Sigmoid(), nn.AvgPool2d(2), nn.Conv2d(4, 4, 1), nn.Tanh(), nn.Flatten()
    model, x = nn.Sequential(*layers, nn.Linear(36, 5), nn.Softmax(1)).eval(), torch.randn(8, 3, 8, 8) * 3
    converted = quantised(model, x, target="ethos-u55")
    compiled = on_device(converted, target="ethos-u55")
    assert (compiled(x) - converted(x)).abs().max() <= 1 / 256
    grids = [node.args[1:3] for node in converted.graph.nodes if node.name.startswith("quantize_per_tensor")]
    assert {(1 / 256, 0), (1 / 128, 128)} <= set(grids)
    program = torch_tpu.export(compiled, x)
    assert len([op for op in program.ops if not op.copies]) == 7
    assert {(op.output.type.scale, op.output.type.zero_point) for op in program.ops} <= set(grids)


def test_a_float_layer_gets_no_quantiser():
    model, x = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))).eval(), torch.randn(20, 8)
    converted = quantised(model, x, overrides={"1": "f32"})
    compiled = on_device(converted)
    assert_near(compiled(x), converted(x), 5e-3)
    assert [torch_tpu.explain(compiled, x).precisions[name] for name in "012"] == ["int8", "f32", "int8"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"precision": "auto"}, "Pass 'int8'"),
        ({"target": "egde"}, "edge"),
        ({"overrides": {"hed": "int16"}}, "matches no module or layer. Did you mean 'head'"),
    ],
)
def test_bad_arguments_are_refused(arguments, words):
    with pytest.raises(TpuError, match=words):
        quantised(branching(), torch.randn(2, 3, 8, 8), **arguments)
