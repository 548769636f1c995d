"""The two executors: the plain reference and the byte-level device."""

import os
import sys

from torch_tpu.ir.errors import TpuError

if sys.platform == "win32" or not hasattr(os, "register_at_fork"):  # the kernels and their threads need POSIX
    raise TpuError("torch_tpu does not run on Windows itself. Use it in WSL, the Windows Subsystem for Linux.")
