"""The residual CNN of the Brevitas example on the device, against Brevitas: as a whole, and layer by layer."""

import torch
from torch import nn

import torch_tpu
from examples import brevitas_digits


class Sum(nn.Module):
    def __init__(self, add, relu):
        super().__init__()
        self.add, self.relu = add, relu

    def forward(self, x, y):
        return self.relu(self.add(x, y))


def largest_steps(model, images):
    """The most steps by which any layer differs from Brevitas, when both get Brevitas's input to that layer.

    Each piece runs from one quantiser to the next. Its inputs are already on the first one's grid.
    """
    steps = []

    def check(piece, *inputs):
        with torch.no_grad():
            expected = piece.eval()(*inputs)
        found = torch.compile(piece, backend="tpu", options={"fallback": "error"})(*inputs)
        steps.append(int(((found - expected.value) / expected.scale).abs().max().round()))
        return expected.value

    stem, branch, tail, operand = model.stem, model.branch, model.tail, model.add.input_quant
    x = check(nn.Sequential(model.pixels, stem), images)
    y = check(nn.Sequential(stem[1], branch[:2]), x)
    y = check(nn.Sequential(branch[1:], operand), y)
    x = check(nn.Sequential(stem[1], operand), x)
    x = check(Sum(model.add, tail[0]), x, y)
    x = check(tail, x)
    check(nn.Sequential(tail[2], model.pool), x)
    return max(steps)


def digits():
    train_images, train_labels, images, labels = brevitas_digits.digits()
    print("| Scales | Bits | Top-1 % | Brevitas's top-1 % | Agreement % | Identical logits | Worst layer | Host ops |")
    print("|---|---|---|---|---|---|---|---|")
    for power_of_two in (False, True):
        for bits in (8, 4, 2):
            torch.manual_seed(0)
            model = brevitas_digits.train(
                brevitas_digits.ResidualNet(bits, power_of_two), train_images, train_labels, 8
            )
            compiled = torch.compile(model, backend="tpu")
            with torch.no_grad():
                found, expected = compiled(images), model(images)
            ours, theirs = found.argmax(1), expected.argmax(1)
            shares = (100 * hits.double().mean() for hits in (ours == labels, theirs == labels, ours == theirs))
            print(
                f"| {'power of two' if power_of_two else 'float'} | {bits} | {' | '.join(f'{s:.1f}' for s in shares)} "
                f"| {'yes' if torch.equal(found, expected) else 'no'} | {largest_steps(model, images)} "
                f"| {len(torch_tpu.explain(compiled, images).host_ops)} |",
                flush=True,
            )
    print()
