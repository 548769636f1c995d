"""Checks imported models on the device against the tools that made them: Brevitas and ONNX Runtime.

    python -m benchmarks.imported IMAGENET [--only PART ...] [--limit N] [--files FOLDER]

IMAGENET holds `calibration/` and `evaluation/`; see `datasets.py`. The weights come from the Hugging Face hub.
"""

import argparse
import functools
import tempfile
import warnings
from pathlib import Path

import onnxruntime
import timm
import torch
from brevitas.graph.calibrate import bias_correction_mode, calibration_mode
from brevitas.graph.quantize import preprocess_for_quantize, quantize
from onnxruntime import quantization

import torch_tpu
from benchmarks import datasets
from benchmarks.imported_digits import digits
from benchmarks.timing import cpu_name

BATCH = 10
FLOAT_IMAGES = 100  # enough to show that two float results match


class Data:
    def __init__(self, imagenet, limit, folder):
        self.calibration, _ = datasets.images(imagenet, "calibration")
        self.images, self.labels = datasets.images(imagenet, "evaluation", limit=limit)
        self.folder = folder

    def logits(self, model, count=None):
        return datasets.predict(model, self.images[:count], BATCH)

    @functools.cached_property
    def direct(self):
        return self.logits(on_device(resnet(50), self.calibration))

    def exported(self, dynamo):
        path = self.folder / f"resnet50_{dynamo}.onnx"
        sizes = (
            {"dynamic_shapes": [{0: "batch"}], "verbose": False} if dynamo else {"dynamic_axes": {"x": {0: "batch"}}}
        )
        if not path.exists():
            torch.onnx.export(resnet(50), (self.calibration[:2],), path, input_names=["x"], dynamo=dynamo, **sizes)
        return path

    def row(self, name, ours, peer_name, peer):
        labels = self.labels[: len(ours)]
        found = datasets.scores(ours, peer, labels)
        error = (ours - peer).abs().max() / peer.abs().max()
        print(
            f"| {name} | {peer_name} | {len(ours)} | {found['top1']:.2f} | {found['top1'] + found['drop']:.2f} "
            f"| {found['agreement']:.1f} | {error:.1e} |",
            flush=True,
        )


def on_device(model, calibration=None, **options):
    """With `fallback="error"`, a result means that no op ran on the host."""
    compiled = torch.compile(model, backend="tpu", options={"fallback": "error", **options})
    if calibration is not None:
        with torch_tpu.calibrate(compiled):
            for batch in calibration.split(BATCH):
                compiled(batch)
    return compiled


def in_runtime(path, fused=True):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.x64quantprecision", "1")  # or u8 × s8 saturates on CPUs without VNNI
    options.add_session_config_entry("session.disable_quant_qdq", "0" if fused else "1")
    session = onnxruntime.InferenceSession(path, options)
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def resnet(depth):
    return timm.create_model(f"resnet{depth}.a1_in1k", pretrained=True).eval()


def brevitas_ptq(data):
    model = quantize(preprocess_for_quantize(resnet(18), equalize_iters=20)).eval()
    for mode in (calibration_mode, bias_correction_mode):
        with torch.no_grad(), mode(model):
            for batch in data.calibration.split(BATCH):
                model(batch)
    data.row("ResNet-18, Brevitas's PTQ", data.logits(on_device(model)), "Brevitas", data.logits(model))


def onnx_float(data, dynamo):
    path, name = data.exported(dynamo), f"ResNet-50, {'torch.export' if dynamo else 'TorchScript'} exporter"
    ours = data.logits(on_device(torch_tpu.from_onnx(path), precision="f32"), FLOAT_IMAGES)
    data.row(f"{name}, f32", ours, "ONNX Runtime", data.logits(in_runtime(path), FLOAT_IMAGES))
    ours = data.logits(on_device(torch_tpu.from_onnx(path), data.calibration))
    data.row(f"{name}, int8", ours, "the module, compiled to int8", data.direct)


def onnx_qdq(data, weights):
    class Reader(quantization.CalibrationDataReader):
        feeds = iter([{"x": batch.numpy()} for batch in data.calibration.split(BATCH)])

        def get_next(self):
            return next(self.feeds, None)

    path = data.folder / f"qdq_{weights}.onnx"
    types = {"s8": quantization.QuantType.QInt8, "u8": quantization.QuantType.QUInt8}
    if not path.exists():
        source = data.exported(dynamo=False)
        quantization.quantize_static(
            source, path, Reader(), per_channel=True, activation_type=types["u8"], weight_type=types[weights]
        )
    ours = data.logits(on_device(torch_tpu.from_onnx(path)))
    data.row(f"ResNet-50, QDQ file, u8 × {weights}", ours, "ONNX Runtime", data.logits(in_runtime(path)))
    if weights == "u8":  # some of its biases fill 32 bits, and the fused convolution wraps around on them
        unfused = data.logits(in_runtime(path, fused=False))
        data.row("ResNet-50, QDQ file, u8 × u8", ours, "ONNX Runtime, QDQ fusion off", unfused)


RESNETS = {
    "brevitas": brevitas_ptq,
    "torchscript": functools.partial(onnx_float, dynamo=False),
    "export": functools.partial(onnx_float, dynamo=True),
    "qdq": functools.partial(onnx_qdq, weights="s8"),
    "qdq-u8": functools.partial(onnx_qdq, weights="u8"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("imagenet", type=Path)
    parser.add_argument("--only", nargs="+", choices=["digits", *RESNETS], default=["digits", *RESNETS])
    parser.add_argument("--limit", type=int, help="score only the first N images")
    parser.add_argument("--files", type=Path, help="keep the ONNX files in this folder, and use those already there")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="brevitas|onnx|torch.onnx")
    print(f"{cpu_name()}\n")
    if "digits" in options.only:
        digits()
    if parts := [RESNETS[name] for name in options.only if name in RESNETS]:
        print(
            "| On the device | Peer | Images | Top-1 % | Peer's top-1 % | Agreement % | Largest error ÷ largest logit |"
        )
        print("|---|---|---|---|---|---|---|")
        with tempfile.TemporaryDirectory() as folder:
            data = Data(options.imagenet, options.limit, options.files or Path(folder))
            data.folder.mkdir(parents=True, exist_ok=True)
            for part in parts:
                part(data)


if __name__ == "__main__":
    main()
