"""The schemes that the device cannot keep, and what to do about each."""

from torch_tpu.ir.errors import TpuError

_OR_CALIBRATE = "or compile the float model and calibrate it"


def refusal(path: str, cause: str, remedy: str) -> TpuError:
    return TpuError(f"{path or 'The model'}: {cause}. {remedy}, {_OR_CALIBRATE}.")


def dynamic_scales(path: str) -> TpuError:
    cause = "dynamic quantisation computes scales from each input, and the device's scales are fixed when it compiles"
    return refusal(path, cause, "Quantise statically")


def grouped_scales(path: str, size: int, bits: int) -> TpuError:
    cause = f"{bits}-bit values have a scale for each group of {size}, and the device has one for each channel at most"
    return refusal(path, cause, "Quantise per channel or per tensor")


def other_format(path: str, name: object) -> TpuError:
    cause = f"it is quantised to {name}, and the device keeps integers with a scale for each tensor or channel"
    return refusal(path, cause, "Quantise to such integers")
