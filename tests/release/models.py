"""The models behind the release's files. Their weights and inputs come from NumPy, so no torch version changes them."""

import numpy as np
import torch
from torch import nn


def normal(*shape, seed=0):
    return torch.from_numpy(np.random.RandomState(seed).standard_normal(shape).astype(np.float32))


def filled(model):
    for seed, weight in enumerate(model.parameters(), 100):
        if weight.dim():
            weight.data = normal(*weight.shape, seed=seed) / weight[0].numel() ** 0.5 / (1 if weight.dim() > 1 else 4)
    return model.eval()


def cnn():
    features = nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 4, 3, groups=4), nn.SiLU()
    return filled(nn.Sequential(*features, nn.Flatten(), nn.Linear(16, 10)))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(8, 4, batch_first=True)

    def forward(self, x):
        steps, last = self.gru(x)
        return {"steps": steps, "last": last}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.norm, self.head = nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 10)

    def forward(self, x):
        return self.head(self.norm(x + self.inner(x))).softmax(-1)


IMAGES, SEQUENCES = normal(16, 3, 8, 8), normal(16, 5, 8)
IMAGE, SEQUENCE = normal(2, 3, 8, 8, seed=1), normal(2, 5, 8, seed=1)
