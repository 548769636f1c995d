"""Four-bit weights hurt a small depthwise network. Training on the device's grids wins its accuracy back.

pip install ".[torchao,demo,tflite]"
python examples/qat_digits.py [--out qat_digits]
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

import torch_tpu

BATCH = 64


def network(width: int) -> nn.Module:
    def layer(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
        conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
        return [conv, nn.BatchNorm2d(outputs), nn.ReLU()]

    def separable(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
        return [*layer(inputs, inputs, 3, stride, groups=inputs), *layer(inputs, outputs, 1)]

    body = [*layer(1, width, 3), *separable(width, 2 * width, 1), *separable(2 * width, 4 * width, 2)]
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * width, 10))


def train(model: nn.Module, images: torch.Tensor, labels: torch.Tensor, epochs: int, rate: float) -> None:
    optimiser = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=epochs * -(-len(images) // BATCH))
    for _ in range(epochs):
        for batch in torch.randperm(len(images)).split(BATCH):
            optimiser.zero_grad()
            F.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimiser.step()
            schedule.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("qat_digits"), help="a folder for the C and the .tflite file")
    parser.add_argument("--width", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    data = load_digits()  # the UCI digits that ship with scikit-learn
    images, labels = torch.tensor(data.images, dtype=torch.float32).unsqueeze(1) / 16, torch.tensor(data.target)
    test, training = torch.randperm(len(labels)).tensor_split([450])

    @torch.no_grad()
    def report(name: str, model: nn.Module) -> None:
        print(f"{name:28}{(model(images[test]).argmax(1) == labels[test]).float().mean():.1%}")

    model = network(options.width)
    train(model, images[training], labels[training], epochs=20, rate=0.02)
    report("float", model.eval())

    calibrated = torch.compile(model, backend="tpu", options={"target": "cortex-m4", "precision": "w4a8"})
    with torch_tpu.calibrate(calibrated):
        calibrated(images[training])
    report("4 bits, calibrated", calibrated)

    any_batch = [{0: torch.export.Dim.DYNAMIC}]
    exported = torch.export.export(model.train(), (images[:BATCH],), dynamic_shapes=any_batch).module()
    prepared = prepare_qat_pt2e(exported, torch_tpu.Quantizer(target="cortex-m4", precision="w4a8"))
    train(prepared, images[training], labels[training], epochs=10, rate=0.003)
    trained = pt2e.move_exported_model_to_eval(convert_pt2e(prepared))
    report("4 bits, trained", trained)

    compiled = torch.compile(trained, backend="tpu", options={"target": "cortex-m4"})
    report("the same, on cortex-m4", compiled)
    options.out.mkdir(exist_ok=True)
    torch_tpu.export(compiled, images[:1]).to_c(options.out / "c")

    compiled = torch.compile(trained, backend="tpu", options={"target": "ethos-u55"})
    report("the same, on ethos-u55", compiled)
    torch_tpu.export(compiled, images[:1]).to_tflite(options.out / "digits.tflite")


if __name__ == "__main__":
    main()
