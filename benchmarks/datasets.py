"""Reads the benchmarks' data folders.

An image folder has `calibration/` and `evaluation/`, each with 224×224 pictures named by their ImageNet-1k class index.
github.com/EliSchwartz/imagenet-sample-images has a picture for each class. A sentence folder has `calibration.tsv` and
`evaluation.tsv`, with `sentence<TAB>label` lines from the Stanford Sentiment Treebank (Socher et al., 2013).
"""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def images(folder, split, mean=IMAGENET_MEAN, std=IMAGENET_STD, limit=None):
    """Normalised [N, 3, 224, 224] images, and their classes."""
    paths = sorted((Path(folder) / split).glob("*.jp*g"))[:limit]
    if not paths:
        raise SystemExit(f"No JPEG files in {Path(folder) / split}.\n\n{__doc__}")
    pixels = torch.from_numpy(np.stack([np.asarray(Image.open(path).convert("RGB")) for path in paths]))
    x = (pixels / 255 - torch.tensor(mean)) / torch.tensor(std)
    return x.permute(0, 3, 1, 2).contiguous(), torch.tensor([int(path.stem) for path in paths])


def sentences(folder, split):
    rows = [line.split("\t") for line in (Path(folder) / f"{split}.tsv").read_text().splitlines()]
    rows = [row for row in rows if row[-1].strip().isdigit()]
    return [text for text, _ in rows], torch.tensor([int(label) for _, label in rows])


def predict(model, x, batch=10):
    with torch.no_grad():
        return torch.cat([model(part) for part in x.split(batch)])


def scores(logits, eager, labels):
    """Top-1 %, its drop from eager in points, the % of top classes equal to eager's, and the centred cosine."""
    top1, eager_top1 = (100 * (y.argmax(1) == labels).double().mean().item() for y in (logits, eager))
    centred = [y - y.mean(1, keepdim=True) for y in (logits, eager)]
    return {
        "top1": top1,
        "drop": eager_top1 - top1,
        "agreement": 100 * (logits.argmax(1) == eager.argmax(1)).double().mean().item(),
        "cosine": torch.cosine_similarity(*centred).mean().item(),
    }
