"""The time of `compiled(x)` against ONNX Runtime's int8 and eager f32, interleaved and on equal threads.

    python -m benchmarks.speed IMAGES SENTENCES [--only NAME ...] [--cache FOLDER] [--threads N]

IMAGES and SENTENCES are the data folders of `datasets.py`; a few calibration samples are all that is read. Weights come
from the Hugging Face hub, except MobileNetV2's, which are random, with BatchNorm statistics taken from the images.
`--cache` keeps ONNX Runtime's files for the next run. `peer.py` says which of its forms count.
"""

import argparse
import functools
import tempfile
from pathlib import Path

import onnxruntime
import torch

import torch_tpu
from benchmarks import datasets, peer
from benchmarks.timing import cpu_name, interleaved
from torch_tpu.device_sim.codegen.isa import native_paths

SAMPLES, TOKENS = 16, 64
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return self.model(*inputs).logits


def pictures(folders, *normalisation):
    return (datasets.images(folders.images, "calibration", *normalisation, limit=SAMPLES)[0],)


def resnet(depth, folders):
    import timm

    return timm.create_model(f"resnet{depth}.a1_in1k", pretrained=True), pictures(folders)


def mobilenet(folders):
    import torchvision

    torch.manual_seed(0)
    model, samples = torchvision.models.mobilenet_v2(), pictures(folders)
    torch.optim.swa_utils.update_bn([samples], model)
    return model, samples


def distilbert(folders):
    import transformers

    texts = datasets.sentences(folders.sentences, "calibration")[0][:SAMPLES]
    tokenise = transformers.AutoTokenizer.from_pretrained(DISTILBERT)
    tokens = tokenise(texts, padding="max_length", truncation=True, max_length=TOKENS, return_tensors="pt")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
    return Logits(model), (tokens["input_ids"], tokens["attention_mask"])


def vit(folders):
    import transformers

    model = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return Logits(model), pictures(folders, (0.5,) * 3, (0.5,) * 3)


# Each model's maker, its batch sizes, and how many of the samples calibrate it.
MODELS = {
    "resnet18": (functools.partial(resnet, 18), (1, 16), 8),
    "resnet50": (functools.partial(resnet, 50), (1, 16), 8),
    "mobilenetv2": (mobilenet, (1,), 8),
    "distilbert": (distilbert, (1,), 8),
    "vit": (vit, (1,), 2),
}


def on_device(model, batches=()):
    torch.compiler.reset()
    compiled = torch.compile(model, backend="tpu", dynamic=False, options={"fallback": "error"})
    if batches:
        with torch_tpu.calibrate(compiled):
            for batch in batches:
                compiled(*batch)
    return compiled


def int8_rows(name, options):
    make, sizes, count = MODELS[name]
    model, samples = make(options)
    batches = [tuple(x[index : index + 1] for x in samples) for index in range(count)]
    rivals = {"ours": on_device(model.eval(), batches), "eager": model}
    rivals |= peer.peers(model, batches, options.cache / name, peer.FORMS)
    for size in sizes:
        args = [x[:size] for x in samples]
        seconds = interleaved({key: functools.partial(f, *args) for key, f in rivals.items()}, options.seconds)
        best = min((form for form in peer.FORMS if not peer.saturates(form)), key=seconds.get)
        times = " | ".join(f"{1e3 * each:.2f}" for each in seconds.values())
        ours = seconds["ours"]
        yield f"| {name} | {size} | {times} | {ours / seconds[best]:.2f} ({best}) | {ours / seconds['eager']:.2f} |"


def float_row(options):
    model, (samples,) = resnet(50, options)
    rivals = {"ours": on_device(model.eval()), "eager": model}
    ours, eager = interleaved({key: functools.partial(f, samples[:1]) for key, f in rivals.items()}).values()
    return f"Uncalibrated f32 resnet50: {1e3 * ours:.2f} ms, eager {1e3 * eager:.2f} ms, ratio {ours / eager:.2f}"


def mlp_row(options):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10)).eval()
    x = torch.randn(1, 64)
    rivals = {"ours": on_device(model, [(x,)]), "eager": torch.compile(lambda x: model(x), backend="eager")}
    ours, eager = interleaved({key: functools.partial(f, x) for key, f in rivals.items()}, 2).values()
    return f'Two-layer MLP: {1e6 * ours:.0f} µs a call, {1e6 * (ours - eager):+.0f} µs on backend="eager"'


OTHERS = {"f32": float_row, "mlp": mlp_row}


@torch.no_grad()
def report(options):
    print(f"{cpu_name()}, path {native_paths()[0]}, {torch.get_num_threads()} threads. Medians, in ms.")
    print(f"torch {torch.__version__}, ONNX Runtime {onnxruntime.__version__}\n")
    forms = " | ".join(f"ORT {form}" + " (saturates)" * peer.saturates(form) for form in peer.FORMS)
    print(f"| Model | Batch | Ours | Eager f32 | {forms} | Ours / peer | Ours / eager |")
    print("|---" * (6 + len(peer.FORMS)) + "|")
    for name in options.only:
        for row in int8_rows(name, options) if name in MODELS else ["", OTHERS[name](options)]:
            print(row, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path)
    parser.add_argument("sentences", type=Path)
    parser.add_argument("--only", nargs="+", choices=[*MODELS, *OTHERS], default=[*MODELS, *OTHERS])
    parser.add_argument("--cache", type=Path)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seconds", type=float, default=8, help="of timing for each row")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    with tempfile.TemporaryDirectory() as folder:
        options.cache = options.cache or Path(folder)
        report(options)


if __name__ == "__main__":
    main()
