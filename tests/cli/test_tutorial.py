"""Runs docs/tutorial.md. Each line of output that it shows must appear, apart from its figures."""

import re
import shlex
import subprocess
from pathlib import Path

from tests.cli.conftest import Cli
from tests.exporters.c_build import needs_gcc

PAGE = (Path(__file__).parents[2] / "docs/tutorial.md").read_text(encoding="utf-8")


def blocks(language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL))


def without_figures(text):
    return {" ".join(re.sub(r"(?<![\w\[])(0x[0-9a-f]+|\d[\d,.]*)", "N", line).split()) for line in text.splitlines()}


@needs_gcc
def test_the_tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(blocks("python"), {})
    commands = set()
    for step in re.split(r"^\$ ", blocks("console").replace("\\\n", ""), flags=re.MULTILINE)[1:]:
        line, _, shown = step.partition("\n")
        program, *arguments = shlex.split(line, comments=True)
        if program == "torch-tpu":
            printed = Cli()(shlex.join(arguments), code=int("# exits with 1" in line)).out
            commands.add(arguments[0])
        else:
            printed = subprocess.run(line, shell=True, check=True, capture_output=True, text=True).stdout
        assert without_figures(shown) - {""} <= without_figures(printed), printed
    assert commands >= {"check", "compile", "compare", "eval", "report", "export"}
