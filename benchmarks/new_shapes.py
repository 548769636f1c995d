"""What the first call at a new input shape costs, and a whole data set of varying shapes against eager.

    python -m benchmarks.new_shapes IMAGES SENTENCES [--only batches lengths dataset]

The folders are those of `datasets.py`, and the models are downloaded.
"""

import argparse
import statistics
import time

import timm
import torch
import transformers

import torch_tpu
from benchmarks import datasets
from benchmarks.timing import cpu_name

BATCH = 16  # sentences


def seconds(function, *args, **kwargs):
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start


def calibrated(model, batches):
    compiled = torch.compile(model, backend="tpu")
    with torch_tpu.calibrate(compiled):
        for batch in batches:
            compiled(**batch)
    return compiled


def batches(args):
    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    x = datasets.images(args.images, "calibration", limit=16)[0]
    compiled = calibrated(model, [{"x": part} for part in x.split(8)])
    compiled(x[:8])
    one = min(seconds(model, x[:1]) for _ in range(5))
    for size in (4, 2, 3, 6, 12, 1):
        extra = seconds(compiled, x[:size]) - seconds(compiled, x[:size])
        yield (
            f"ResNet-50, calibrated at batch 8: batch {size}",
            f"{extra:.2f} s",
            f"{extra / one:.0f} eager calls of one",
        )


def _padded(name, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return [tokenizer(texts[at : at + BATCH], padding=True, return_tensors="pt") for at in range(0, len(texts), BATCH)]


def lengths(args):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name).eval()
    samples = _padded(name, datasets.sentences(args.sentences, "calibration")[0])
    compiled = calibrated(model, samples)
    times = [seconds(compiled, **{key: x[:1, :length] for key, x in samples[0].items()}) for length in range(8, 24)]
    yield "MiniLM: one sentence of a new length", f"{statistics.median(times):.2f} s", "median of 16"


def dataset(args):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()
    samples, data = (
        _padded(name, datasets.sentences(args.sentences, each)[0]) for each in ("calibration", "evaluation")
    )
    start = time.perf_counter()
    compiled = calibrated(model, samples)
    calibrating = time.perf_counter() - start
    ours, eager = (sum(seconds(run, **batch) for batch in data) for run in (compiled, model))
    shapes = len({batch["input_ids"].shape for batch in data})
    yield f"DistilBERT: all sentences, in {shapes} shapes, compiling included", f"{ours:.1f} s", f"eager: {eager:.1f} s"
    yield "its calibration, before that", f"{calibrating:.1f} s", ""


def main():
    parts = {part.__name__: part for part in (batches, lengths, dataset)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images")
    parser.add_argument("sentences")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    print(f"{cpu_name()}, {torch.get_num_threads()} threads\n\n| Job | Time | |\n|---|---|---|")
    with torch.no_grad():
        for name in args.only:
            for row in parts[name](args):
                print("", *row, "", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
