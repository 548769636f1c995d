"""Builds an exported C folder for a Cortex-M, and runs its self-test in QEMU."""

import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

WARNINGS = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
INSTALLED = all(map(shutil.which, ("arm-none-eabi-gcc", "qemu-system-arm")))
_BOARD = Path(__file__).with_name("board.c")
_LAYOUT = """
ENTRY(reset)
SECTIONS {{
  .vectors 0 : {{ KEEP(*(.vectors)) }}
  .text {ram:#x} : {{ *(.text*) *(.rodata*) }}
  .ARM.exidx : {{ *(.ARM.exidx*) }}
  .data ALIGN(4096) : {{ *(.data*) *(.bss*) *(COMMON) }}
  stack_top = {ram:#x} + 0x400000;
}}
"""


class Core(NamedTuple):
    flags: tuple[str, ...]
    machine: str
    ram: int


CORES = {
    "m4": Core(("-mcpu=cortex-m4", "-mfpu=fpv4-sp-d16", "-mfloat-abi=hard"), "mps2-an386", 0x20000000),
    "m55": Core(("-mcpu=cortex-m55", "-mfloat-abi=hard"), "mps3-an547", 0x21000000),
    "m3": Core(("-mcpu=cortex-m3",), "mps2-an385", 0x20000000),  # has neither DSP nor Helium
}


class Outcome(NamedTuple):
    """Of the last `model_run`. Flash is all of the library and what it links in, and `layers` come from the hook."""

    exact: bool
    instructions: int
    stack: int
    static: int
    flash: int
    layers: list[int]


def run(*command, cwd, check=True):
    result = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True, timeout=170)
    assert not (check and result.returncode), result.stdout + result.stderr
    return result


def emulate(folder, core, *flags):
    """`flags` follow -O2. With -DMODEL_HOOK=after_layer, each layer's instructions are counted."""
    chip, folder = CORES[core], Path(folder)
    gcc = ["arm-none-eabi-gcc", "-mthumb", *chip.flags]
    run(*gcc, "-O2", *WARNINGS, *flags, "-c", "model.c", cwd=folder)
    others = ["model_constants.c", "tpu_runtime.c", "tpu_kernels.c", "tpu_port.c"]
    run(*gcc, "-O2", "-ffunction-sections", "-DTPU_QUIET", "-c", *others, "self_test.c", _BOARD, cwd=folder)
    (folder / "board.ld").write_text(_LAYOUT.format(ram=chip.ram))
    library = ["model.o", *(name.replace(".c", ".o") for name in others)]
    link = [*gcc, "-nostartfiles", "-Wl,--gc-sections", *library]
    run(*link, "self_test.o", "board.o", "-Tboard.ld", "-Wl,--wrap=model_run", "-o", "board.elf", cwd=folder)
    run(*link, "-Wl,--entry=model_run,--defsym=after_layer=model_run", "-o", "alone.elf", cwd=folder)
    text, data, bss = map(int, run("arm-none-eabi-size", "alone.elf", cwd=folder).stdout.split("\n")[1].split()[:3])
    options = "-nic none -display none -semihosting-config enable=on,target=native -icount shift=0"
    said = run("qemu-system-arm", "-M", chip.machine, *options.split(), "-kernel", "board.elf", cwd=folder).stderr
    pairs = [(words[0], int(words[1])) for line in said.split("\n") if len(words := line.split()) == 2]
    figures = dict(pairs)
    assert "instructions" in figures and not figures["wrapped"], said
    layers = [count for key, count in pairs if key == "layer"]
    return Outcome(figures["status"] == 0, figures["instructions"], figures["stack"], data + bss, text + data, layers)
