"""Transformers, an LSTM and a Mamba model in integers, with default options, against eager f32.

python -m benchmarks.sequences IMAGES SENTENCES [--models vit distilbert ...] [--limit N]
"""

import argparse
import math

import torch
from torch.nn import functional as F

import torch_tpu
from benchmarks import datasets, sequence_models
from benchmarks.timing import cpu_name, interleaved
from benchmarks.trained import narrow_share
from benchmarks.trained_models import Case

TOKENS = 64
NEW_TOKENS = 8


def _classes(labels):
    def judge(ours, eager):
        found = datasets.scores(torch.cat(ours), torch.cat(eager), labels)
        return "top-1 {top1:.2f} %, drop {drop:.2f}, agreement {agreement:.1f} %".format(**found)

    return judge


def _sentences(name, args):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def batches(texts):
        encoded = tokenizer(texts, padding="max_length", max_length=TOKENS, truncation=True, return_tensors="pt")
        return [
            {key: encoded[key][i : i + 8] for key in ("input_ids", "attention_mask")} for i in range(0, len(texts), 8)
        ]

    texts, labels = datasets.sentences(args.sentences, "evaluation")
    calibration = batches(datasets.sentences(args.sentences, "calibration")[0])
    return calibration, batches(texts[: args.limit]), labels[: args.limit]


def vit(args):
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    half = (0.5,) * 3
    calibration, _ = datasets.images(args.images, "calibration", half, half)
    x, labels = datasets.images(args.images, "evaluation", half, half, args.limit)
    batches = ([{"pixel_values": part} for part in images.split(4)] for images in (calibration, x))
    return Case(model, *batches, lambda batch, y: y.logits, _classes(labels))


def distilbert(args):
    from transformers import AutoModelForSequenceClassification

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    *batches, labels = _sentences(name, args)
    model = AutoModelForSequenceClassification.from_pretrained(name)
    return Case(model, *batches, lambda batch, y: y.logits, _classes(labels))


def distilgpt2(args):
    from transformers import AutoModelForCausalLM

    name = "distilbert/distilgpt2"

    def losses(batch, y):
        real = batch["attention_mask"][:, 1:].bool()
        return F.cross_entropy(y.logits[:, :-1][real], batch["input_ids"][:, 1:][real], reduction="none")

    def judge(*both):
        ours, eager = (math.exp(torch.cat(parts).mean()) for parts in both)
        return f"perplexity {ours:.1f} against {eager:.1f}, {100 * (ours / eager - 1):+.1f} %"

    return Case(AutoModelForCausalLM.from_pretrained(name), *_sentences(name, args)[:2], losses, judge)


def minilm(args):
    from huggingface_hub import hf_hub_download

    model = torch_tpu.from_onnx(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    calibration, evaluation, _ = _sentences("Xenova/all-MiniLM-L6-v2", args)
    for batch in (*calibration, *evaluation):
        batch["token_type_ids"] = torch.zeros_like(batch["input_ids"])

    def judge(ours, eager):
        cosines = torch.cosine_similarity(torch.cat(ours), torch.cat(eager))
        return f"embedding cosine {cosines.mean():.4f}, least {cosines.min():.4f}"

    return Case(model, calibration, evaluation, lambda batch, y: (y * batch["attention_mask"][..., None]).sum(1), judge)


def _digits(make):
    def case(args):
        (x, y), (test, labels) = sequence_models.digit_rows()
        batches = ([{"x": part} for part in rows.split(100)] for rows in (x[:400], test))
        return Case(sequence_models.trained(make, x, y), *batches, lambda batch, y: y, _classes(labels))

    return case


CASES = {
    "vit": vit,
    "distilbert": distilbert,
    "distilgpt2": distilgpt2,
    "minilm": minilm,
    "lstm": _digits(sequence_models.LstmClassifier),
    "mamba": _digits(sequence_models.MambaClassifier),
}


def generation(model, table, batch):
    """Runs `generate` on the compiled forward, with its cache, and scores the tokens that it picks with eager."""
    prompt, eager = batch["input_ids"][:1, :4], model.forward
    model.forward = torch.compile(eager, backend="tpu", options={"calibration": table, "fallback": "error"})
    tokens = model.generate(prompt, max_new_tokens=NEW_TOKENS, pad_token_id=model.config.eos_token_id)
    del model.forward
    same = int((model(tokens).logits[:, 3:-1].argmax(-1) == tokens[:, 4:]).sum())
    return f"; `generate` picks eager's choice for {same} of {tokens.shape[1] - 4} tokens"


def measure(name, case):
    model = case.model.eval()
    compiled = torch.compile(model, backend="tpu")
    with torch_tpu.calibrate(compiled) as table:
        for batch in case.calibration:
            compiled(**batch)
    result = case.judge(*([case.read(batch, run(**batch)) for batch in case.evaluation] for run in (compiled, model)))
    one = {key: x[:1] for key, x in case.evaluation[0].items()}
    if getattr(model, "can_generate", bool)():
        result += generation(model, table, one)
    coverage = torch_tpu.explain(compiled, **one)
    floats = sum(any(x.dtype.is_float for x in op.inputs) for program in coverage.programs for op in program.ops)
    exact = torch_tpu.compare(compiled, **one).bit_exact
    times = interleaved({"device": lambda: compiled(**one), "eager": lambda: model(**one)})
    print(
        f"| {name} | {result} | {len(coverage.host_ops)} | {floats} | {'yes' if exact else 'NO'} "
        f"| {narrow_share(coverage.programs):.0%} | {times['device'] / times['eager']:.2f}× |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog=datasets.__doc__)
    parser.add_argument("images")
    parser.add_argument("sentences")
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--limit", type=int, help="score only this many samples")
    args = parser.parse_args()
    print(f"{cpu_name()}, {torch.get_num_threads()} threads\n")
    print("| Model | Against eager f32 | Host ops | Float ops | Equals reference | 8 × 8 MACs | Time ÷ eager |")
    print("|---|---|---|---|---|---|---|")
    with torch.no_grad():
        for name in args.models:
            measure(name, CASES[name](args))


if __name__ == "__main__":
    main()
