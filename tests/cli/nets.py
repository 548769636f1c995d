"""Models that the command-line tests name as nets.py:name."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm, self.head = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Linear(8 * 3 * 3, 10)
        self.body = nn.Conv2d(8, 8, 3, stride=2, padding=1)
        self.norm.running_mean.normal_(0, 0.3)

    def forward(self, x):
        return self.head(self.body(self.norm(self.stem(x)).relu()).relu().flatten(1))


class Sorts(Net):
    def forward(self, x):
        return torch.linalg.inv(self.stem(x).cummax(1).values + 9 * torch.eye(6))


class Branches(Net):
    def forward(self, x):
        y = self.stem(x)
        return y * 2 if y.sum() > 0 else y


class Swish(nn.Module):
    def forward(self, x):
        return x.sigmoid() * x


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.act, self.head = nn.Embedding(50, 16), Swish(), nn.Linear(16, 3)

    def forward(self, ids, mask=None):
        hidden = self.act(self.embed(ids))
        hidden = hidden if mask is None else hidden * mask[..., None]
        return {"logits": self.head(hidden.sum(1)), "hidden": hidden}


def fragile():
    """Its first layer adds a large constant that its second takes away, which eight bits cannot survive."""
    first, second = nn.Linear(8, 8), nn.Linear(8, 4)
    with torch.no_grad():
        first.bias += 3000
        second.weight.copy_(torch.eye(8)[:4] - torch.eye(8)[4:])
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), first, nn.ReLU(), second)


def talkative():
    print("building")
    return nn.Linear(8, 4)


def broken():
    return {}["missing"]
