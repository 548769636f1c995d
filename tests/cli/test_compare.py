"""`compare` names the stage and the layer at which a fault was planted."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.importers.onnx_models import quantise
from torch_tpu.compiler import simplify
from torch_tpu.device_sim import reference
from torch_tpu.fx_ir.graph import layer_of


def divergence(cli, source):
    found = cli.json(f"compare {source}", 1)["first_divergence"]
    return found["stage"], found["layer"]


def test_a_sound_model_agrees_at_every_stage(cli):
    facts = cli.json("compare net.onnx -s x.npy --blame")
    assert [stage["stage"] for stage in facts["stages"]] == ["eager", "traced", "folded", "reference", "device"]
    assert all({"/stem/Conv", "/head/Gemm"} <= {y["name"] for y in stage["layers"]} for stage in facts["stages"])
    assert facts["bit_exact"] and sum(layer["share"] for layer in facts["blame"]) == pytest.approx(1)


@pytest.mark.parametrize("precision", ["f32", "bf16", "int16"])
def test_so_do_other_precisions(cli, precision):
    assert cli.json(f"compare nets.py:Net -s x.npy --precision {precision}")["first_divergence"] is None


def test_a_module_of_several_ops_is_not_held_to_its_first(cli):
    np.save("ids.npy", np.arange(12).reshape(2, 6))
    stages = cli.json("compare nets.py:Tagger -s ids.npy")["stages"]
    assert min(layer["cosine"] for stage in stages for layer in stage["layers"]) > 0.999


def test_a_files_own_rounding_is_no_error(cli, x):
    quantise(Path("net.onnx"), [x])
    stage = cli.json("compare quantised.onnx -s x.npy")["stages"][3]
    assert len(stage["layers"]) > 3 and min(layer["cosine"] for layer in stage["layers"]) > 0.9999


def test_an_importer_fault(cli, monkeypatch):
    import torch_tpu

    def misread(path, read=torch_tpu.from_onnx):
        model = read(path)
        (layer,) = (module for module in model.modules() if getattr(module, "_tpu_name", "") == "/body/Conv")
        (weight,) = (x for x in layer.state_dict().values() if x.dim() == 4)
        weight.copy_(weight.flip(2))
        return model

    monkeypatch.setattr(torch_tpu, "from_onnx", misread, raising=False)
    assert divergence(cli, "net.onnx -s x.npy") == ("eager", "/body/Conv")
    cli("compare net.onnx -s x.npy --skip-onnx")


def test_a_folding_fault(cli, monkeypatch):
    def wrongly(graph, fold=simplify.fold_batch_norm):
        fold(graph)
        for node in graph.nodes:
            if "weight" in node.kwargs and layer_of(node).name == "body":
                node.kwargs["weight"].meta["value"] = node.kwargs["weight"].meta["value"].flip(2)

    monkeypatch.setattr(simplify, "fold_batch_norm", wrongly)
    assert divergence(cli, "nets.py:Net -s x.npy") == ("folded", "body")


def test_a_quantisation_loss(cli):
    np.save("wide.npy", np.load("x.npy") * 50)
    assert divergence(cli, "nets.py:Net --calibration table.json -s wide.npy")[0] == "reference"
    assert "worst layers" in cli("compare nets.py:Net -s x.npy --min-cosine 1", 1).out


def test_a_device_that_leaves_its_specification(cli, monkeypatch):
    def otherwise(op, inputs, run_op=reference.run_op):
        if op.name == "body":
            op = replace(
                op, epilogue=replace(op.epilogue, offset=op.epilogue.offset + (1 << op.epilogue.rshift.astype(int)))
            )
        return run_op(op, inputs)

    monkeypatch.setattr(reference, "run_op", otherwise)
    assert divergence(cli, "nets.py:Net -s x.npy") == ("device", "body")


def test_a_model_on_the_host_does_not_pass(cli):
    Path("host.py").write_text(
        "import torch\nclass M(torch.nn.Module):\n def forward(s, x): return x.cummax(-1).values"
    )
    assert "Nothing ran on the device" in cli("compare host.py:M -s x.npy --precision f32", 1).out


def test_dumps_of_every_stage_line_up(cli, net, x):
    for stage in ("onnx", "eager", "traced", "folded", "reference", "device"):
        cli(f"dump net.onnx -s x.npy --index 2 --stage {stage} -o {stage}.npz")
    cli("dump net.onnx -s x.npy --index 2 --real -o real.npz")
    for pair in ("onnx.npz eager.npz", "traced.npz folded.npz", "reference.npz device.npz"):
        assert len(cli.json(f"tensors compare {pair}")["tensors"]) >= 4
    assert not cli.json("tensors compare folded.npz real.npz --min-cosine 0.999")["only_got"]
    cli("tensors compare folded.npz real.npz", 1)
    values = cli.json("tensors show onnx.npz /head/Gemm")["values"]
    torch.testing.assert_close(torch.tensor(values), net(x[2:3]))
