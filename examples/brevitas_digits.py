"""Trains a small residual CNN with Brevitas at 8, 4 and 2 bits, and runs it as true integers with no calibration.

pip install ".[brevitas,demo]"
python examples/brevitas_digits.py [--bits 8 4 2] [--power-of-two]
"""

import argparse

import brevitas.nn as qnn
import torch
import torch.nn.functional as F
from brevitas import quant
from sklearn.datasets import load_digits
from torch import nn

import torch_tpu


class ResidualNet(nn.Module):
    """With `power_of_two` there is no float in the net: no BatchNorm, and biases are integers too."""

    def __init__(self, bits: int, power_of_two: bool = False, width: int = 16) -> None:
        super().__init__()
        if power_of_two:
            signed, unsigned = quant.Int8ActPerTensorFixedPoint, quant.Uint8ActPerTensorFixedPoint
            weights = {"weight_quant": quant.Int8WeightPerTensorFixedPoint, "bias_quant": quant.Int32Bias}
        else:
            signed, unsigned = quant.Int8ActPerTensorFloat, quant.Uint8ActPerTensorFloat
            weights = {"weight_quant": quant.Int8WeightPerChannelFloat}

        def conv(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
            layer = qnn.QuantConv2d(inputs, outputs, 3, stride, 1, bias=power_of_two, weight_bit_width=bits, **weights)
            return layer if power_of_two else nn.Sequential(layer, nn.BatchNorm2d(outputs))

        def relu() -> nn.Module:
            return qnn.QuantReLU(act_quant=unsigned, bit_width=bits, return_quant_tensor=True)

        self.pixels = qnn.QuantIdentity(act_quant=signed, return_quant_tensor=True)
        self.stem = nn.Sequential(conv(1, width), relu())
        self.branch = nn.Sequential(conv(width, width), relu(), conv(width, width))
        self.add = qnn.QuantEltwiseAdd(input_quant=signed, output_quant=None, input_bit_width=max(bits, 4))
        self.tail = nn.Sequential(relu(), conv(width, 2 * width, stride=2), relu())
        self.pool = qnn.TruncAvgPool2d(2, bit_width=max(bits, 4))
        self.classifier = qnn.QuantLinear(8 * width, 10, weight_bit_width=bits, **weights)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.stem(self.pixels(x))
        x = self.tail(self.add(x, self.branch(x)))
        return self.classifier(self.pool(x).flatten(1))


def digits() -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Training images and labels, then test images and labels, from the UCI digits that ship with scikit-learn."""
    data = load_digits()
    images, labels = torch.tensor(data.images, dtype=torch.float32).unsqueeze(1) / 16, torch.tensor(data.target)
    test, train = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0)).tensor_split([450])
    return images[train], labels[train], images[test], labels[test]


def train(model: nn.Module, images: torch.Tensor, labels: torch.Tensor, epochs: int) -> nn.Module:
    optimiser = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=epochs * -(-len(images) // 64))
    model.train()
    for _ in range(epochs):
        for batch in torch.randperm(len(images)).split(64):
            optimiser.zero_grad()
            F.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimiser.step()
            schedule.step()
    return model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bits", type=int, nargs="+", default=[8, 4, 2], choices=range(2, 9))
    parser.add_argument("--power-of-two", action="store_true", help="use power-of-two scales")
    parser.add_argument("--epochs", type=int, default=8)
    options = parser.parse_args()
    train_images, train_labels, images, labels = digits()
    print("bits  Brevitas  device  same class  same logits  host ops")
    for bits in options.bits:
        torch.manual_seed(0)
        model = train(ResidualNet(bits, options.power_of_two), train_images, train_labels, options.epochs)
        compiled = torch.compile(model, backend="tpu")
        with torch.no_grad():
            expected, found = model(images), compiled(images)
        theirs, ours = expected.argmax(1), found.argmax(1)
        shares = [hits.float().mean() for hits in (theirs == labels, ours == labels, ours == theirs)]
        same_logits = torch.isclose(found, expected, rtol=0, atol=0 if options.power_of_two else 1e-4).all(1)
        host_ops = len(torch_tpu.explain(compiled, images).host_ops)
        print(
            f"{bits:4}  {shares[0]:8.1%}  {shares[1]:6.1%}  {shares[2]:10.1%}  "
            f"{same_logits.float().mean():11.1%}  {host_ops:8}"
        )


if __name__ == "__main__":
    main()
