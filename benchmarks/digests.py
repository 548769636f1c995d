"""A digest of each saved program, to show that a change to the compiler changed no byte, or else what it cost.

    python -m benchmarks.digests IMAGENET [--models NAME ...] > before.tsv

Run it on two commits on one machine, and compare the files: float calibration differs between CPUs in its last bits.
The weights are random, so the cosine only tells one commit from another. IMAGENET is described in `datasets.py`.
"""

import argparse
import hashlib
import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch
import torchvision
import transformers

import torch_tpu
from benchmarks import datasets, sequence_models, zoo_models
from examples import brevitas_digits

SAMPLES = 8
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}


class FirstOutput(torch.nn.Module):
    def __init__(self, model, **options):
        super().__init__()
        self.model, self.options = model, options

    def forward(self, x):
        return self.model(x, **self.options)[0]


def text_model(kind, config, images, **options):
    return FirstOutput(kind(config), **options), torch.randint(0, 500, (SAMPLES + 1, 24))


def vit(images):
    return FirstOutput(transformers.ViTModel(transformers.ViTConfig(**SIZES))), images


def sequence_model(kind, images):
    return kind(), torch.rand(SAMPLES + 1, 8, 8)


def resnet(images):
    return torchvision.models.resnet18(), images


def imported_resnet(images):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "resnet.onnx"
        torch.onnx.export(torchvision.models.resnet18().eval(), (images[:1],), path, dynamo=False)
        return torch_tpu.from_onnx(path), images


def brevitas_net(bits, images):
    digits, labels, *_ = brevitas_digits.digits()
    with torch.enable_grad():
        return brevitas_digits.train(brevitas_digits.ResidualNet(bits), digits[:256], labels[:256], 1), digits[:9]


MODELS = {
    **{name: partial(zoo_models.build, name) for name in zoo_models.ZOO},
    "resnet18": resnet,
    "vit": vit,
    "bert": partial(text_model, transformers.BertModel, transformers.BertConfig(vocab_size=500, **SIZES)),
    "gpt2": partial(
        text_model, transformers.GPT2LMHeadModel, transformers.GPT2Config(vocab_size=500, **SIZES), use_cache=False
    ),
    "llama": partial(
        text_model, transformers.LlamaForCausalLM, transformers.LlamaConfig(vocab_size=500, **SIZES), use_cache=False
    ),
    "lstm": partial(sequence_model, sequence_models.LstmClassifier),
    "mamba": partial(sequence_model, sequence_models.MambaClassifier),
    "onnx_resnet18": imported_resnet,
    "brevitas_8": partial(brevitas_net, 8),
    "brevitas_4": partial(brevitas_net, 4),
}


def narrow_share(program):
    """The share of the multiplies whose operands both have at most 8 bits."""
    products = [op for op in program.ops if op.macs and op.kind != "scan"]
    narrow = sum(op.macs for op in products if all(x.dtype.itemsize == 1 for x in op.inputs))
    return narrow / max(sum(op.macs for op in products), 1)


def row(name, images):
    torch.manual_seed(0)
    model, inputs = MODELS[name](images)
    compiled, x = torch.compile(model.eval(), backend="tpu"), inputs[-1:]
    with torch_tpu.calibrate(compiled):
        for sample in inputs[:-1].split(1):
            compiled(sample)
    program = torch_tpu.export(compiled, x)
    with tempfile.TemporaryDirectory() as folder:
        program.save(path := Path(folder) / "program.tpu")
        digest = hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    ours, eager = (torch.utils._pytree.tree_leaves(y)[0].flatten().double() for y in (program(x), model(x)))
    cosine = torch.cosine_similarity(ours - ours.mean(), eager - eager.mean(), 0)
    return name, digest, len(program.ops), program.stats.cycles, f"{narrow_share(program):.3f}", f"{cosine:.5f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("imagenet")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    images, _ = datasets.images(options.imagenet, "calibration", limit=SAMPLES + 1)
    print("model", "digest", "ops", "cycles", "share of 8×8", "centred cosine", sep="\t")
    with torch.no_grad():
        for name in options.models:
            print(*row(name, images), sep="\t", flush=True)


if __name__ == "__main__":
    main()
