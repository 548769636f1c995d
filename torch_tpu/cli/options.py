"""The arguments and groups of options that commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

MODELS = "an .onnx, .tflite or .pt2 file, or file.py:name"
ModelName = Annotated[str, typer.Argument(metavar="MODEL", help=f"The model: {MODELS}.", show_default=False)]
SourceName = Annotated[
    str, typer.Argument(metavar="PROGRAM|MODEL", help="A program, or a model to compile first.", show_default=False)
]
Index = Annotated[int, typer.Option("--index", min=0, help="Which sample to start from.")]


def output_option(about: str) -> Any:
    return typer.Option("--output", "-o", metavar="PATH", help=about, show_default=False)


def _option(panel: str, metavar: str | None, about: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=about, rich_help_panel=panel, show_default=False, **more)


@dataclass(frozen=True)
class ModelOptions:
    weights: Annotated[
        Path | None, _option("Model", "FILE", "A state dict for file.py:name: .safetensors, or from torch.save.")
    ] = None
    input_shape: Annotated[
        list[str] | None,
        _option("Model", "SHAPE", "Fixes sizes, once for each input: 1x3x224x224, ids=1x64:int64, or batch=4."),
    ] = None


@dataclass(frozen=True)
class SampleOptions:
    samples: Annotated[
        Path | None,
        _option("Samples", "PATH", "An .npy, .npz or image file, a folder of them, or a list.", "--samples", "-s"),
    ] = None
    limit: Annotated[int | None, _option("Samples", "N", "Use only the first N samples.", min=1)] = None
    resize: Annotated[
        str | None,
        _option("Samples", "SIZE", "256 scales the shorter side and crops the centre; 224x224 (H×W) stretches."),
    ] = None
    mean: Annotated[
        str | None, _option("Samples", "R,G,B", "Subtracted from pixels in [0, 1]: numbers, or `imagenet`.")
    ] = None
    std: Annotated[str | None, _option("Samples", "R,G,B", "Then divides them: numbers, or `imagenet`.")] = None
    pixel_max: Annotated[
        float | None, _option("Samples", "X", "What white is before --mean and --std: 1, or 255 for some models.")
    ] = None
    bgr: Annotated[bool, _option("Samples", None, "Give the model blue, green, red.", "--bgr")] = False


@dataclass(frozen=True)
class CompileOptions:
    target: Annotated[
        str | None,
        _option("Compiling", "NAME", "edge (the default), another preset such as cortex-m4, or a TOML file."),
    ] = None
    precision: Annotated[
        str | None, _option("Compiling", "NAME", "auto (the default), int8, int16, w4a8, bf16, f16 or f32.")
    ] = None
    override: Annotated[
        list[str] | None, _option("Compiling", "GLOB=NAME", "A precision for some layers. May be repeated.")
    ] = None
    scheme: Annotated[
        str | None, _option("Compiling", "NAME", "asymmetric (the default), symmetric or power_of_two.")
    ] = None
    objective: Annotated[
        str | None, _option("Compiling", "NAME", "What the plan saves: cycles (the default), traffic or memory.")
    ] = None
    config: Annotated[
        Path | None, _option("Compiling", "FILE", "Options as JSON or TOML, as `tune` writes. Flags win over it.")
    ] = None
    calibration: Annotated[
        Path | None, _option("Compiling", "FILE", "A table from `calibrate`, or in TPU-MLIR's form.")
    ] = None
    calibrate_on: Annotated[
        Path | None, _option("Compiling", "PATH", "Samples to calibrate on. With no table, --samples are used.")
    ] = None
    method: Annotated[
        str | None, _option("Compiling", "NAME", "auto (the default), minmax, percentile, kl, mse or cosine.")
    ] = None
    fidelity: Annotated[
        str | None, _option("Compiling", "X", "The centred cosine that calibration checks for: 0.99, or `none`.")
    ] = None


@dataclass(frozen=True)
class PortOptions:
    pixel_input: Annotated[
        str | None,
        _option("Inputs and outputs", "LAYOUT", "Take uint8 pixels, nhwc or nchw, with --mean and --std folded in."),
    ] = None
    integer_inputs: Annotated[
        bool, _option("Inputs and outputs", None, "Take integers, already quantised.", "--integer-inputs")
    ] = False
    integer_outputs: Annotated[
        bool, _option("Inputs and outputs", None, "Return integers and their scales.", "--integer-outputs")
    ] = False
    cut_at: Annotated[
        list[str] | None, _option("Inputs and outputs", "LAYER", "End the program at this layer. May be repeated.")
    ] = None
