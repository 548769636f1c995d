"""The int8 programs, at batch 1, whose graphs the planning benchmark plans."""

import functools

import torch
from torch import nn

import torch_tpu
from benchmarks import datasets, zoo_models

SAMPLES = 4  # ranges hardly change a plan, so a few are enough


def resnet(depth, images):
    import timm

    return timm.create_model(f"resnet{depth}.a1_in1k", pretrained=True), images


def vit(images):
    from transformers import AutoModelForImageClassification

    return AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224"), images


def distilbert(tokens, images):
    from transformers import AutoModelForSequenceClassification

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    return AutoModelForSequenceClassification.from_pretrained(name), torch.randint(1000, 30000, (2, tokens))


def lstm(steps, images):
    return nn.LSTM(64, 128, num_layers=2, batch_first=True), torch.randn(2, steps, 64)


MODELS = {
    **{name: functools.partial(zoo_models.build, name) for name in zoo_models.ZOO},
    **{f"resnet{depth}": functools.partial(resnet, depth) for depth in (18, 50)},
    **{f"distilbert_{tokens}": functools.partial(distilbert, tokens) for tokens in (64, 512)},
    **{f"lstm_{steps}": functools.partial(lstm, steps) for steps in (10, 1000)},
    "vit": vit,
    "unet_1080p": functools.partial(zoo_models.build, "unet"),
}


@torch.no_grad()
def program(name, folder):
    torch.manual_seed(0)
    model, samples = MODELS[name](datasets.images(folder, "calibration", limit=SAMPLES)[0])
    compiled = torch.compile(model.eval(), backend="tpu", options={"fidelity": None})  # random weights get widened
    with torch_tpu.calibrate(compiled):
        for x in samples.split(1):
            compiled(x)
    return torch_tpu.export(compiled, torch.zeros(1, 3, 1080, 1920) if name == "unet_1080p" else samples[:1])
