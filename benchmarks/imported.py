"""Checks imported ResNets on the device against the tools that made them: Brevitas and ONNX Runtime.

    python -m benchmarks.imported IMAGENET [--only brevitas onnx qdq] [--limit N]

IMAGENET holds `calibration/` and `evaluation/`; see `datasets.py`. The weights come from the Hugging Face hub.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import onnxruntime
import timm
import torch
from brevitas.graph.calibrate import bias_correction_mode, calibration_mode
from brevitas.graph.quantize import preprocess_for_quantize, quantize
from onnxruntime import quantization

import torch_tpu
from benchmarks import datasets

BATCH = 10
Model = Callable[[torch.Tensor], torch.Tensor]


class Scorer:
    def __init__(self, images: torch.Tensor, labels: torch.Tensor) -> None:
        self.images, self.labels = images, labels

    def row(self, name: str, model: Model, peer: torch.Tensor | None = None) -> torch.Tensor:
        """Prints one line and returns the logits. `peer` holds the logits that it is compared with."""
        with torch.no_grad():
            model(self.images[:BATCH])
            start = time.perf_counter()
            logits = datasets.predict(model, self.images, BATCH)
            each = (time.perf_counter() - start) / len(self.images)
        line = f"  {name:<40} top-1 {(logits.argmax(1) == self.labels).float().mean():7.2%}  {1e3 * each:6.1f} ms"
        if peer is not None:
            agreement = (logits.argmax(1) == peer.argmax(1)).float().mean()
            line += f"  agreement {agreement:7.2%}  largest difference {(logits - peer).abs().max():.1e}"
        print(line, flush=True)
        return logits


def on_device(model: torch.nn.Module, calibration: torch.Tensor | None = None, **options: str) -> Model:
    """With `fallback="error"`, a result means that no op ran on the host."""
    compiled = torch.compile(model, backend="tpu", options={"fallback": "error", **options})
    if calibration is not None:
        with torch_tpu.calibrate(compiled):
            for batch in calibration.split(BATCH):
                compiled(batch)
    return compiled


def in_runtime(path: Path) -> Model:
    session = onnxruntime.InferenceSession(path)
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def resnet(depth: int) -> torch.nn.Module:
    return timm.create_model(f"resnet{depth}.a1_in1k", pretrained=True).eval()


def exported(example: torch.Tensor, path: Path, dynamo: bool) -> Path:
    sizes = {"dynamic_shapes": [{0: "batch"}], "verbose": False} if dynamo else {"dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(resnet(50), (example,), path, input_names=["x"], dynamo=dynamo, **sizes)
    return path


def brevitas_ptq(scorer: Scorer, calibration: torch.Tensor, folder: Path) -> None:
    print("ResNet-18 after Brevitas's post-training quantisation, with no calibration of ours")
    model = quantize(preprocess_for_quantize(resnet(18), equalize_iters=20)).eval()
    for mode in (calibration_mode, bias_correction_mode):
        with torch.no_grad(), mode(model):
            for batch in calibration.split(BATCH):
                model(batch)
    peer = scorer.row("Brevitas", model)
    scorer.row("device", on_device(model), peer)


def onnx_float(scorer: Scorer, calibration: torch.Tensor, folder: Path) -> None:
    print("ResNet-50 from each of torch's exporters: f32 against ONNX Runtime, int8 against the direct road")
    direct = scorer.row("torch.compile of the module, int8", on_device(resnet(50), calibration))
    for dynamo, name in ((False, "TorchScript exporter"), (True, "torch.export exporter")):
        path = exported(calibration[:2], folder / f"resnet50_{dynamo}.onnx", dynamo)
        peer = scorer.row(f"{name}, ONNX Runtime f32", in_runtime(path))
        scorer.row(f"{name}, device f32", on_device(torch_tpu.from_onnx(path), precision="f32"), peer)
        scorer.row(f"{name}, device int8", on_device(torch_tpu.from_onnx(path), calibration), direct)


def onnx_qdq(scorer: Scorer, calibration: torch.Tensor, folder: Path) -> None:
    print("ONNX Runtime's QDQ file of ResNet-50 (per channel, u8 × u8), with no calibration of ours")

    class Reader(quantization.CalibrationDataReader):
        feeds = iter([{"x": batch.numpy()} for batch in calibration.split(BATCH)])

        def get_next(self) -> dict | None:
            return next(self.feeds, None)

    path, unsigned = folder / "qdq.onnx", quantization.QuantType.QUInt8  # u8 × s8 saturates on CPUs without VNNI
    source = exported(calibration[:2], folder / "resnet50.onnx", dynamo=False)
    quantization.quantize_static(
        source, path, Reader(), per_channel=True, activation_type=unsigned, weight_type=unsigned
    )
    peer = scorer.row("ONNX Runtime", in_runtime(path))
    scorer.row("device", on_device(torch_tpu.from_onnx(path)), peer)


PARTS = {"brevitas": brevitas_ptq, "onnx": onnx_float, "qdq": onnx_qdq}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("imagenet", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--limit", type=int, help="score only the first N images")
    options = parser.parse_args()
    calibration, _ = datasets.images(options.imagenet, "calibration")
    scorer = Scorer(*datasets.images(options.imagenet, "evaluation", limit=options.limit))
    with tempfile.TemporaryDirectory() as folder:
        for part in options.only:
            PARTS[part](scorer, calibration, Path(folder))


if __name__ == "__main__":
    main()
