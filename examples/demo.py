"""Trains a small residual CNN on scikit-learn's digits, and runs it on the device in int8."""

import time

import torch
from sklearn.datasets import load_digits
from torch import nn

import torch_tpu


def conv(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = conv(width, width), conv(width, width)

    def forward(self, x):
        return torch.relu(x + self.second(torch.relu(self.first(x))))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.fine = conv(1, 32), Block(32)
        self.down, self.coarse = conv(32, 64, stride=2), Block(64)
        self.head = nn.Linear(64, 10)

    def forward(self, x):
        x = self.fine(torch.relu(self.stem(x)))
        x = self.coarse(torch.relu(self.down(x)))
        return self.head(x.mean((2, 3)))


def train(model, x, y, epochs=5):
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs)
    for _ in range(epochs):
        for batch in torch.randperm(len(x)).split(32):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
            optimiser.step()
        schedule.step()
    return model.eval()


def milliseconds(model, x):
    """The best of several calls."""
    times = []
    for _ in range(20):
        start = time.perf_counter()
        model(x)
        times.append(time.perf_counter() - start)
    return 1000 * min(times)


def main():
    torch.manual_seed(0)
    pixels, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels))
    x, y = torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8)[order] / 16, torch.tensor(labels)[order]
    train_x, train_y, test_x, test_y = x[:1297], y[:1297], x[1297:], y[1297:]
    model = train(Net(), train_x, train_y).requires_grad_(False)

    compiled = torch.compile(model, backend="tpu")
    with torch_tpu.calibrate(compiled):
        for batch in train_x[:400].split(100):
            compiled(batch)

    print("Accuracy on 500 test digits")
    for name, run in (("eager f32", model), ("device int8", compiled)):
        print(f"  {name:<12}{(run(test_x).argmax(1) == test_y).double().mean():.1%}")

    print("\nEach layer against eager")
    print(torch_tpu.compare(compiled, test_x[:16]))

    print("\nThe program and its memory plan, for one digit")
    print(torch_tpu.export(compiled, test_x[:1]))

    eager, device = milliseconds(model, test_x[:16]), milliseconds(compiled, test_x[:16])
    print(f"\nSpeed on 16 digits: eager f32 {eager:.2f} ms, device int8 {device:.2f} ms ({eager / device:.1f}×)")


if __name__ == "__main__":
    main()
