"""Trains a CNN on scikit-learn's digits, and validates it on the device every epoch, with one compiled object."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import torch_tpu


def digits():
    """Images and labels to train on, then images and labels to validate on."""
    pixels, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    x, y = torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8)[order] / 16, torch.tensor(labels)[order]
    return x[:1280], y[:1280], x[1280:], y[1280:]


def network():
    def block(inputs, outputs, stride):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())

    return nn.Sequential(block(1, 16, 1), block(16, 32, 2), nn.Flatten(), nn.Dropout(0.1), nn.Linear(512, 10))


def train_epoch(compiled, optimiser, x, y):
    compiled.train()  # train mode runs on the host, and says so once
    for batch in torch.randperm(len(x)).split(32):
        optimiser.zero_grad()
        nn.functional.cross_entropy(compiled(x[batch]), y[batch]).backward()
        optimiser.step()


@torch.no_grad()
def accuracy(model, x, y):
    return (torch.cat([model(batch) for batch in x.split(128)]).argmax(1) == y).double().mean()


def main():
    torch.manual_seed(0)
    train_x, train_y, test_x, test_y = digits()
    model = network()
    compiled = torch.compile(model, backend="tpu")
    optimiser = torch.optim.Adam(model.parameters(), 2e-3)
    for epoch in range(1, 4):
        train_epoch(compiled, optimiser, train_x, train_y)
        compiled.eval()
        with torch_tpu.calibrate(compiled):  # the weights have moved, so the ranges have too
            for batch in train_x[:256].split(128):
                compiled(batch)
        eager, device = accuracy(model, test_x, test_y), accuracy(compiled, test_x, test_y)
        print(f"epoch {epoch}: eager f32 {eager:.1%}, device int8 {device:.1%}")


if __name__ == "__main__":
    main()
