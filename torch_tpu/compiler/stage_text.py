"""Writes the text of every stage to the `dump_dir`."""

from pathlib import Path

from torch import fx

from torch_tpu.compiler.pipeline import Compiled
from torch_tpu.fx_ir.graph import describe
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.files import write_atomically
from torch_tpu.ir.formats import text
from torch_tpu.program import executable_of


def dump_stages(folder: Path, number: int, traced: fx.Graph, folded: fx.Graph, compiled: Compiled) -> None:
    """`number` counts the model's compilations, so that none overwrites another."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TpuError(f"Cannot make the dump_dir {folder}: {error.strerror}. Choose a writable folder.") from error
    executables = [executable_of(stage.program) for stage in compiled.device_stages]
    stages = {
        "traced": describe(traced),
        "folded": describe(folded),
        "ops": "\n\n".join(text.graph_text(executable.graph) for executable in executables),
        "plan": "\n\n".join(map(text.plan_text, executables)),
        "commands": "\n\n".join(map(text.commands_text, executables)),
    }
    for index, (name, content) in enumerate(stages.items(), 1):
        write_atomically(folder / f"{number:03}_{index}_{name}.txt", content)
