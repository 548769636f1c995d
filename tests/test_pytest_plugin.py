"""The plugin, as another project's suite meets it."""

import subprocess
import sys

PLAIN = """
import sys

def test_nothing_heavy_is_loaded(tpu_target):
    assert tpu_target.name == "edge" and not {"torch"} & set(sys.modules)
"""
PARITY = """
import pytest, torch

@pytest.mark.parametrize("floor", [0.99, 1.0], ids=["sound", "../strict"])
def test_model(tpu, floor):
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()).eval(), torch.randn(16, 8)
    compiled = tpu.compile(model, calibrate_on=x, precision="int8")
    tpu.assert_parity(compiled, x, min_cosine=floor)
"""


def pytest_in(folder, *options):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *options]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)


def test_other_suites_load_no_torch(tmp_path):
    (tmp_path / "test_plain.py").write_text(PLAIN)
    assert "1 passed" in pytest_in(tmp_path).stdout
    refused = pytest_in(tmp_path, "--tpu-target", "egde")
    assert refused.returncode == 4 and "'edge'" in refused.stderr


def test_each_target_runs_and_a_failure_leaves_its_report(tmp_path):
    (tmp_path / "suite").mkdir()
    (tmp_path / "suite/test_parity.py").write_text(PARITY)
    (tmp_path / "chip.toml").write_text('preset = "tiny"')
    options = ("--tpu-target=mcu", "--tpu-target=chip.toml")
    printed = pytest_in(tmp_path, *options).stdout
    reports = sorted(tmp_path.rglob("*.tpu.html"))
    assert "2 failed, 2 passed" in printed and [path.parent.name for path in reports] == ["suite"] * 2
    for path, target in zip(reports, ("chip", "mcu"), strict=True):
        page = path.read_text(encoding="utf-8")
        assert str(path) in printed and f"layers on {target}" in page and 'id="errors"' in page
    (tmp_path / "suite/test_parity.py").write_text(
        PARITY.replace(", torch", "").partition("    model, x")[0] + "    pass"
    )
    assert "4 passed" in pytest_in(tmp_path, *options).stdout and not list(tmp_path.rglob("*.tpu.html"))
