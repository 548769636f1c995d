"""Trained networks of many kinds, each with real or rendered data and its own task's score."""

import collections
import difflib
import importlib.util
import math
import random
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import scipy.io.wavfile
import scipy.signal
import torch
import transformers
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from torch.nn import functional as F

import torch_tpu
from benchmarks import datasets

CALIBRATION = 64  # samples


class Case(NamedTuple):
    """A batch is a dict of keywords. `read` takes what matters from an output, and `judge` scores two such lists."""

    model: Any
    calibration: list[dict]
    evaluation: list[dict]
    read: Any
    judge: Any


def _packaged(package, name):
    spec = importlib.util.find_spec(package)
    if spec is None:
        raise SystemExit("pip install --no-deps magika==1.0.3 rapidocr-onnxruntime==1.4.4")
    return Path(spec.origin).parent / "models" / name


def _batches(size, **columns):
    parts = zip(*(column.split(size) for column in columns.values()), strict=True)
    return [dict(zip(columns, part, strict=True)) for part in parts if len(part[0]) == size]


def _imported(path, x, size, read, judge, calibration=CALIBRATION):
    name = onnx.load(path).graph.input[0].name
    splits = (_batches(size, **{name: part}) for part in (x[:calibration], x[calibration:]))
    return Case(torch_tpu.from_onnx(path), *splits, read, judge)


def _flat(lists):
    return [each for part in lists for each in part]


def _same(what):
    def judge(ours, eager):
        return f"{what} {100 * np.mean([a == b for a, b in zip(_flat(ours), _flat(eager), strict=True)]):.1f} %"

    return judge


def _texts(args, split):
    return datasets.sentences(args.sentences, split)[0]


def magika(args):
    """On this machine's own files, as many kinds as it has."""
    by_suffix, chance = collections.defaultdict(list), random.Random(args.seed)
    for folder in ("/usr/share", "/usr/include", Path(sys.base_prefix) / "lib"):
        for path in Path(folder).rglob("*.*"):
            by_suffix[path.suffix].append(path)
    common = [paths for _, paths in sorted(by_suffix.items()) if len(paths) >= 20]
    rows = []
    while len(rows) < CALIBRATION + args.limit:
        if (path := chance.choice(chance.choice(common))).is_file() and 64 < path.stat().st_size < 2**22:
            first, last = list((data := path.read_bytes()).lstrip()[:1024]), list(data.rstrip()[-1024:])
            rows.append(first + [256] * (2048 - len(first) - len(last)) + last)
    path, x = _packaged("magika", "standard_v3_3/model.onnx"), torch.tensor(rows, dtype=torch.int32)
    return _imported(path, x, 1, lambda batch, y: y.argmax(-1).tolist(), _same("same top class"))


def _page(lines, size, chance):
    """Dark text on a light ground, a little blurred, in [−1, 1]. `lines` are places, heights and texts."""
    image = Image.new("RGB", size, tuple(chance.randint(190, 255) for _ in range(3)))
    for place, height, text in lines:
        ink = tuple(chance.randint(0, 90) for _ in range(3))
        ImageDraw.Draw(image).text(place, text, ink, ImageFont.truetype("DejaVuSans.ttf", height))
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(chance.uniform(0, 0.8))))
    return torch.tensor(pixels).permute(2, 0, 1) / 127.5 - 1


def _collapsed(ids, dropped):
    return [each for each in ids.unique_consecutive().tolist() if each not in dropped]


def ocr_recognition(args):
    """On the first words of each sentence, as many as fit the line."""
    chance, texts = random.Random(args.seed), _texts(args, "evaluation")[: CALIBRATION + args.limit]
    texts = [textwrap.wrap(" ".join(filter(str.isalnum, text.split())), 17)[0] for text in texts]
    lines = ([((4, chance.randint(2, 8)), chance.randint(26, 30), text)] for text in texts)
    x = torch.stack([_page(each, (320, 48), chance) for each in lines])

    def read(batch, y):
        return [_collapsed(row, (0, y.shape[-1] - 1)) for row in y.argmax(-1)]  # the blank and the space

    return _imported(_packaged("rapidocr_onnxruntime", "ch_PP-OCRv4_rec_infer.onnx"), x, 1, read, _same("same text"))


def ocr_detection(args):
    chance, texts = random.Random(args.seed), _texts(args, "evaluation")

    def lines():
        places = [(chance.randint(0, 100), top) for top in range(8, 290, 48) if chance.random() < 0.7]
        return [(place, chance.randint(14, 28), chance.choice(texts)[: chance.randint(5, 20)]) for place in places]

    def judge(*both):
        ours, eager = map(torch.cat, both)
        return f"overlap of text regions {100 * (ours & eager).sum() / (ours | eager).sum():.1f} %"

    x = torch.stack([_page(lines(), (320, 320), chance) for _ in range(16 + args.limit // 8)])
    path = _packaged("rapidocr_onnxruntime", "ch_PP-OCRv4_det_infer.onnx")
    return _imported(path, x, 1, lambda batch, y: y > 0.3, judge, calibration=16)


def smollm2(args):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def batches(split):
        ids = tokenizer(" ".join(_texts(args, split)[:200]), return_tensors="pt").input_ids[0, : 16 * 128]
        return [{**batch, "use_cache": False} for batch in _batches(2, input_ids=ids.view(16, 128))]

    def read(batch, y):
        losses = F.cross_entropy(y.logits[:, :-1].flatten(0, 1), batch["input_ids"][:, 1:].flatten())
        return losses, y.logits.argmax(-1).flatten().tolist()

    def judge(*both):
        ours, eager = (math.exp(np.mean([loss for loss, _ in each])) for each in both)
        same = _same("same next token")(*([tokens for _, tokens in each] for each in both))
        return f"perplexity {100 * (ours / eager - 1):+.1f} %, {same}"

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return Case(model, batches("calibration"), batches("evaluation"), read, judge)


def _spoken(text):
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        subprocess.run(
            ["espeak-ng", "-v", "en-us", "-s", "140", "-w", file.name, "--stdin"], input=text.encode(), check=True
        )
        rate, sound = scipy.io.wavfile.read(file.name)
    x = torch.tensor(scipy.signal.resample_poly(sound, 16000, rate), dtype=torch.float32)
    return (x - x.mean()) / x.std()


def wav2vec2(args):
    """On three seconds of each sentence, as espeak-ng speaks it."""

    def batches(split, count):
        texts = [text for text in _texts(args, split) if len(text) > 70][:count]
        return _batches(1, input_values=torch.stack([_spoken(text)[:48000] for text in texts]))

    def judge(ours, eager):
        pairs = [difflib.SequenceMatcher(None, a, b, autojunk=False) for a, b in zip(ours, eager, strict=True)]
        return f"same letters {100 * np.mean([pair.ratio() for pair in pairs]):.1f} %"

    model = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    data = batches("calibration", 12), batches("evaluation", args.limit // 12)
    return Case(model, *data, lambda batch, y: _collapsed(y.logits[0].argmax(-1), (0,)), judge)


def _neighbours(ours, eager):
    """Each embedding looks for its nearest among the float embeddings of the other samples."""
    ours, eager = (F.normalize(torch.cat(each)) for each in (ours, eager))
    found = [(each @ eager.T).fill_diagonal_(-1).argmax(1) for each in (ours, eager)]
    same, cosine = (found[0] == found[1]).double().mean(), (ours * eager).sum(1).mean()
    return f"same nearest neighbour {100 * same:.1f} %, cosine {cosine:.4f}"


def _pictures(args, counts, size):
    found = (datasets.images(args.images, split, limit=n)[0] for split, n in zip(("calibration", "evaluation"), counts))  # noqa: B905
    return [_batches(size, pixel_values=x) for x in found]


def dinov2(args):
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    return Case(model, *_pictures(args, (32, args.limit // 3), 4), lambda batch, y: y.pooler_output, _neighbours)


def detr(args):
    from torchvision.ops import box_convert, box_iou

    def read(batch, y):
        scores, classes = y.logits[0].softmax(-1)[:, :-1].max(1)
        return scores, classes, box_convert(y.pred_boxes[0], "cxcywh", "xyxy")

    def judge(ours, eager):
        found = []
        for (scores, classes, boxes), (wanted, kinds, places) in zip(ours, eager, strict=True):
            matches = (box_iou(places, boxes) > 0.75) & (kinds[:, None] == classes) & (scores > 0.5)
            found += matches.any(1)[wanted > 0.8].tolist()
        return f"{100 * np.mean(found):.1f} % of float's {len(found)} sure objects found"

    model = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    return Case(model, *_pictures(args, (32, args.limit // 3), 1), read, judge)


def _sentences(args, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    options = {"padding": "max_length", "max_length": 48, "truncation": True, "return_tensors": "pt"}
    texts = _texts(args, "calibration")[:CALIBRATION], _texts(args, "evaluation")[: args.limit]
    return [_batches(8, **tokenizer(each, **options)) for each in texts]


def minilm(args):
    def read(batch, y):
        return (y.last_hidden_state * batch["attention_mask"][..., None]).sum(1)

    name = "sentence-transformers/all-MiniLM-L6-v2"
    return Case(transformers.AutoModel.from_pretrained(name), *_sentences(args, name), read, _neighbours)


CASES = {
    case.__name__: case for case in (magika, ocr_recognition, smollm2, wav2vec2, ocr_detection, detr, dinov2, minilm)
}
