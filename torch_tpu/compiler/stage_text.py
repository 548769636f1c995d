"""Writes the text of every stage to the `dump_dir`."""

from pathlib import Path

from torch import fx

from torch_tpu.compiler.pipeline import Compiled, lower_stages
from torch_tpu.fx_ir.graph import describe
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.files import write_atomically
from torch_tpu.ir.formats import text
from torch_tpu.program import executable_of
from torch_tpu.quant.quantise import pass_texts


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
    files = {f"{index}_{name}": content for index, (name, content) in enumerate(stages.items(), 1)}
    sources = filter(None, (source for _, source in lower_stages(folded)[0]))
    passes = [
        pass_texts(source, stage.settings.policy) for source, stage in zip(sources, compiled.device_stages, strict=True)
    ]
    for letter, name in zip("abcd", passes[0] if passes else (), strict=False):
        files[f"2{letter}_{name}"] = "\n".join(texts[name] for texts in passes)
    for name, content in files.items():
        write_atomically(folder / f"{number:03}_{name}.txt", content)
