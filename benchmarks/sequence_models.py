"""Small recurrent and state-space models, and training them on scikit-learn's digits read row by row."""

import torch
from torch import nn
from torch.nn import functional as F


class LstmClassifier(nn.Module):
    def __init__(self, inputs=8, width=64, classes=10):
        super().__init__()
        self.lstm = nn.LSTM(inputs, width, num_layers=2, batch_first=True)
        self.head = nn.Linear(width, classes)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


class MambaBlock(nn.Module):
    """The block of Gu and Dao (2023) with its residual, on [batch, steps, width]. Its scan is a Python loop."""

    def __init__(self, width=32, state=8, kernel=4):
        super().__init__()
        inner, self.rank, self.state = 2 * width, -(-width // 16), state
        self.norm = nn.RMSNorm(width)
        self.expand = nn.Linear(width, 2 * inner, bias=False)
        self.conv = nn.Conv1d(inner, inner, kernel, padding=kernel - 1, groups=inner)
        self.select = nn.Linear(inner, self.rank + 2 * state, bias=False)
        self.step = nn.Linear(self.rank, inner)
        nn.init.uniform_(self.step.bias, -5, -2)
        self.log_decay = nn.Parameter(torch.arange(1.0, state + 1).log().repeat(inner, 1))
        self.skip = nn.Parameter(torch.ones(inner))
        self.contract = nn.Linear(inner, width, bias=False)

    def forward(self, x):
        steps = x.shape[1]
        u, gate = self.expand(self.norm(x)).chunk(2, -1)
        u = F.silu(self.conv(u.mT)[..., :steps].mT)
        delta, write, read = self.select(u).split([self.rank, self.state, self.state], -1)
        delta = F.softplus(self.step(delta))
        decay = torch.exp(delta[..., None] * -self.log_decay.exp())
        drive = (delta * u)[..., None] * write[:, :, None]
        y = self.scan(decay, drive, read) + u * self.skip
        return x + self.contract(y * F.silu(gate))

    def scan(self, decay, drive, read):
        state, rows = torch.zeros_like(drive[:, 0]), []
        for t in range(drive.shape[1]):
            state = decay[:, t] * state + drive[:, t]
            rows.append((state * read[:, t, None]).sum(-1))
        return torch.stack(rows, 1)


class MambaClassifier(nn.Module):
    def __init__(self, inputs=8, width=32, classes=10):
        super().__init__()
        self.embed = nn.Linear(inputs, width)
        self.blocks = nn.Sequential(MambaBlock(width), MambaBlock(width))
        self.norm = nn.RMSNorm(width)
        self.head = nn.Linear(width, classes)

    def forward(self, x):
        return self.head(self.norm(self.blocks(self.embed(x))).mean(1))


def digit_rows():
    """Training and test sets of ([N, 8, 8] rows, labels)."""
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    x, y = torch.tensor(pixels, dtype=torch.float32).view(-1, 8, 8)[order] / 16, torch.tensor(labels)[order]
    return (x[:1197], y[:1197]), (x[1197:], y[1197:])


def trained(make, x, y, epochs=15):
    torch.manual_seed(0)
    model = make()
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs)
    with torch.enable_grad():
        for _ in range(epochs):
            for batch in torch.randperm(len(x)).split(64):
                optimiser.zero_grad()
                F.cross_entropy(model(x[batch]), y[batch]).backward()
                optimiser.step()
            schedule.step()
    return model.eval()
