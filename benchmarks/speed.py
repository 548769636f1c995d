"""The time of `compiled(x)` against OpenVINO's and ONNX Runtime's int8 and eager f32, in turns and on equal threads.

    python -m benchmarks.speed IMAGES SENTENCES [--only NAME ...] [--cache FOLDER] [--threads N]

IMAGES and SENTENCES are the data folders of `datasets.py`; a few calibration samples are all that is read. Weights come
from the Hugging Face hub. `--cache` keeps ONNX Runtime's files and our calibration tables for the next run. `peer.py`
says which forms count.
"""

import argparse
import functools
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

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


def from_timm(name, folders):
    import timm

    return timm.create_model(name, pretrained=True), pictures(folders)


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


class Case(NamedTuple):
    make: Callable
    sizes: tuple[int, ...] = (1,)
    calibrating: int = 8  # of the samples
    transformer: bool = False


MODELS = {
    "resnet18": Case(functools.partial(from_timm, "resnet18.a1_in1k"), sizes=(1, 16)),
    "resnet50": Case(functools.partial(from_timm, "resnet50.a1_in1k"), sizes=(1, 16)),
    "mobilenetv2": Case(functools.partial(from_timm, "mobilenetv2_100.ra_in1k")),
    "distilbert": Case(distilbert, transformer=True),
    "vit": Case(vit, calibrating=4, transformer=True),
}


def on_device(model, batches=(), table=None):
    """Calibrated on the batches, if there are any. A `table` file is used if it exists, and else written."""
    torch.compiler.reset()
    saved = table is not None and table.exists()
    options = {"fallback": "error"} | ({"calibration": table} if saved else {})
    compiled = torch.compile(model, backend="tpu", dynamic=False, options=options)
    if batches and not saved:
        with torch_tpu.calibrate(compiled) as found:
            for batch in batches:
                compiled(*batch)
        if table is not None:
            found.save(table)
    return compiled


def race(rivals, args, options):
    calls = {key: functools.partial(rival, *args) for key, rival in rivals.items()}
    return interleaved(calls, options.seconds, time.process_time if options.cpu_time else time.perf_counter)


def int8_rows(name, options):
    case, folder, forms = MODELS[name], options.cache / name, peer.exact_forms()
    model, samples = case.make(options)
    batches = [tuple(x[index : index + 1] for x in samples) for index in range(case.calibrating)]
    forms += [form + peer.MATMUL_ONLY for form in forms if case.transformer]
    rivals = peer.peers(model.eval(), batches, folder, forms)
    rivals |= {"ours": on_device(model, batches, folder / "table.json"), "eager": model}
    for size in case.sizes:
        args = [x[:size] for x in samples]
        vino = {f"openvino {form}": peer.OpenVino(folder / f"{form}.onnx", args) for form in _signed(forms)}
        seconds = race(rivals | vino | {"program": torch_tpu.export(rivals["ours"], *args)}, args, options)
        best = min(vino, key=seconds.get), min(forms, key=seconds.get)
        ours, *others = (1e3 * seconds[key] for key in ("ours", *best, "eager"))
        notes = (f" ({best[0].split()[1]})", f" ({best[1]})", "")
        times = " | ".join(f"{time:.2f}{note}" for time, note in zip(others, notes, strict=True))
        ratios = (*(ours / time for time in others), seconds["program"] / seconds[best[0]])
        yield f"| {name} | {size} | {ours:.2f} | {times} | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} |"


def _signed(forms):
    """OpenVINO's integer kernels take signed weights."""
    return [form for form in forms if peer.FORMS[form].largest_weight.dtype.kind == "i"]


def float_row(options):
    model, (samples,) = MODELS["resnet50"].make(options)
    rivals = {"ours": on_device(model.eval()), "eager": model}
    ours, eager = race(rivals, [samples[:1]], options).values()
    return f"Uncalibrated f32 resnet50: {1e3 * ours:.2f} ms, eager {1e3 * eager:.2f} ms, ratio {ours / eager:.2f}"


def mlp_row(options):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10)).eval()
    x = torch.randn(1, 64)
    rivals = {"ours": on_device(model, [(x,)]), "eager": torch.compile(lambda x: model(x), backend="eager")}
    ours, eager = race(rivals, [x], options).values()
    return f'Two-layer MLP: {1e6 * ours:.0f} µs a call, {1e6 * (ours - eager):+.0f} µs on backend="eager"'


OTHERS = {"f32": float_row, "mlp": mlp_row}


@torch.no_grad()
def report(options):
    clock = "one thread's CPU time" if options.cpu_time else f"wall time on {torch.get_num_threads()} threads"
    print(f"{cpu_name()}, path {native_paths()[0]}. Medians of {clock}, in ms.")
    print(f"torch {torch.__version__}, OpenVINO {version('openvino')}, ONNX Runtime {version('onnxruntime')}\n")
    times, ratios = "Ours | OpenVINO | ONNX Runtime | Eager f32", "÷ OpenVINO | ÷ ONNX Runtime | ÷ eager"
    print(f"| Model | Batch | {times} | {ratios} | Exported ÷ OpenVINO |")
    print("|---" * 10 + "|")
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
    parser.add_argument("--seconds", type=float, default=20, help="of timing for each row")
    parser.add_argument("--cpu-time", action="store_true", help="on one thread, in place of wall time: for a busy host")
    options = parser.parse_args()
    torch.set_num_threads(1 if options.cpu_time else options.threads)
    with tempfile.TemporaryDirectory() as folder:
        options.cache = options.cache or Path(folder)
        report(options)


if __name__ == "__main__":
    main()
