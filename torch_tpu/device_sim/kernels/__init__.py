"""The device's kernels. Each module emits a family of them, and builds the records that launch it."""

from torch_tpu.device_sim.kernels.windowed import channelwise, matrix  # noqa: F401
