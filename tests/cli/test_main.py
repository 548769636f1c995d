"""What all commands share: help, streams, exit codes and progress."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import typer
from onnx import helper

from tests.importers.onnx_models import save
from tests.planned import HOSTILE_NAMES
from torch_tpu.cli.main import app


def every_command(group=None, prefix=""):
    for name, command in (group or typer.main.get_command(app)).commands.items():
        yield from every_command(command, f"{name} ") if hasattr(command, "commands") else [(prefix + name, command)]


def imported_by(*arguments):
    ran = subprocess.run([sys.executable, "-X", "importtime", "-m", "torch_tpu", *arguments], capture_output=True)
    assert ran.returncode == 0, ran.stderr
    return set(re.findall(r"\| +(\w+)$", ran.stderr.decode(), re.MULTILINE))


def test_help_loads_nothing_heavy():
    imported = imported_by("compile", "--help")
    assert "typer" in imported and not imported & {"torch", "numpy", "llvmlite", "onnx", "PIL"}


@pytest.mark.parametrize("line", ["run net.tpu -s images", "eval net.tpu -s x.npy --labels labels.txt"])
def test_a_saved_program_needs_no_torch(cli, line):
    Path("labels.txt").write_text("1\n" * 12)
    assert "torch" not in imported_by(*line.split())


def test_windows_is_told_to_use_wsl(cli):
    code = "import os, torch_tpu.cli.main as cli; del os.register_at_fork; cli.app(['inspect', 'net.tpu'])"
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert ran.returncode == 2 and "WSL" in ran.stderr


def test_the_manual_and_the_help_have_every_command_and_option(cli):
    page = (Path(__file__).parents[2] / "docs/cli.md").read_text(encoding="utf-8")
    for name, command in every_command():
        assert f"`{name}" in page and "--json" in cli(f"{name} --help").out
        flags = [option.opts[0] for option in command.params if option.opts[0].startswith("--")]
        assert [flag for flag in flags if not re.search(rf"{flag}(?![\w-])", page)] == []


def test_standard_output_holds_only_the_result(cli):
    assert cli.json("check nets.py:talkative --input-shape 1x8")["macs"] == 32
    assert "building" in cli("check nets.py:talkative --input-shape 1x8").err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compile net.onnx -o p.tpu", "Give --samples"),
        ("compile net.onnx -s x.npy -o missing/p.tpu", "no folder missing"),
        ("compile net.onnx -s x.npy -o images", "it is a folder"),
        ("compile net.onnx -s x.npy -o net.onnx", "overwrite"),
        ("calibrate net.onnx -s x.npy -o x.npy", "overwrite"),
        ("run net.tpu -s x.npy -o net.tpu", "overwrite"),
        ("export net.onnx -s x.npy --onnx ./net.onnx", "overwrite"),
        ("compile net.tpu -o p.tpu", "needs a model"),
        ("compile net.onnx -s x.npy -o p.tpu --target egde", "'edge'"),
        ("compile net.onnx -s x.npy -o p.tpu --method mes", "'mse'"),
        ("compile net.onnx -s x.npy -o p.tpu --override bf16", "no glob"),
        ("compile nets.py:Net -s x.npy -o p.tpu --override stme=bf16", "'stem'"),
        ("compile net.onnx -s x.npy -o p.tpu --pixel-input hwc", "nhwc or nchw"),
        ("compile nets.py:Sorts -s x.npy -o p.tpu", "--cut-at"),
        ("run net.tpu -s x.npy --target tiny", "compiled already, so --target"),
        ("run net.tpu", "needs samples"),
        ("run missing.tpu -s x.npy", "missing.tpu"),
        ("run x.npy -s x.npy", "x.npy"),
        ("export net.tpu", "Nothing is to be written"),
        ("dump net.tpu -s x.npy --index 12 -o d.npz", "no sample 12"),
        ("dump nets.py:Net -s x.npy --stage onnx -o d.npz", "--stage eager"),
    ],
)
def test_bad_input_exits_with_2_and_changes_no_file(cli, line, message):
    def files():
        return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}

    before = files()
    assert message in cli.error(line) and files() == before


def test_a_fault_of_ours_exits_with_3(cli, monkeypatch):
    monkeypatch.setattr("torch_tpu.cli.summaries.program_text", lambda program: 1 / 0)
    ran = cli("inspect net.tpu", 3)
    assert "ZeroDivisionError" in ran.err and not ran.out


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a pseudo-terminal")
def test_a_terminal_gets_a_progress_bar_and_a_log_none(cli):
    assert "Running" not in cli("run net.tpu -s x.npy").err
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "torch_tpu", "run", "net.tpu", "-s", "x.npy"]
    ran = subprocess.run(command, stdout=subprocess.PIPE, stderr=theirs, env={**os.environ, "TERM": "xterm"})
    shown = os.read(ours, 2**16)
    os.close(ours), os.close(theirs)
    assert ran.returncode == 0 and b"Running" in shown and b"/12" in shown and b"Running" not in ran.stdout


def test_an_onnx_files_names_stay_text_in_every_output(cli, tmp_path):
    steps = [helper.make_node("Gemm", [f"t{i}", "w"], [f"t{i + 1}"], name) for i, name in enumerate(HOSTILE_NAMES)]
    (folder := tmp_path / "deep/er").mkdir(parents=True)
    save(folder, steps, {"t0": (1, 4)}, [f"t{len(steps)}"], {"w": np.linalg.qr(np.eye(4) + np.tri(4))[0]})
    os.chdir(folder)
    np.save("x.npy", np.random.default_rng(0).standard_normal((8, 4)))
    lines = [
        "calibrate model.onnx -s x.npy -o table.json",
        "table table.json --tpu-mlir -o table.txt",
        "table table.txt",
        "compile model.onnx --calibration table.txt -o p.tpu",
        "compare model.onnx -s x.npy --blame",
        "report model.onnx -s x.npy -o page.html",
        "profile p.tpu -o profile.csv --trace trace.json",
        "export p.tpu --c c --onnx q.onnx",
        "golden p.tpu -s x.npy -o gold",
        "dump p.tpu -s x.npy -o d.npz",
        "tensors compare gold d.npz",
        "inspect model.onnx --stage folded",
        *(f"inspect p.tpu --stage {stage}" for stage in ("ops", "plan", "commands", "neuron-map")),
    ]
    for line in lines:
        shown = "".join(cli(line))
        assert "\x1b" not in shown, line
    assert [row["layer"] for row in cli.json("profile profile.csv")["layers"]] == [*HOSTILE_NAMES]
    assert "\n=1+1" not in Path("profile.csv").read_text(encoding="utf-8")
    assert HOSTILE_NAMES[0] not in Path("page.html").read_text(encoding="utf-8")
    assert not any("*/ #error" in path.read_text() for path in Path("c").iterdir())
    assert os.listdir(folder.parent) == ["er"] and not Path("x").exists()
