"""The C kernels against the reference: plain under the sanitisers, and all three paths in QEMU."""

import pytest

from tests import graphs, stateful
from tests.device_sim.test_wide_types import wide_norms, wide_tables
from tests.exporters import cortex_m, kernel_cases
from tests.exporters.c_build import needs_gcc, self_test
from tests.lowering.planning.test_filled_attention import decoder, feed
from torch_tpu.exporters.c.source import write_c
from torch_tpu.ir.target import Target
from torch_tpu.lowering.planning import plan

M4, MCU = Target.preset("cortex-m4"), Target.preset("mcu")
needs_qemu = pytest.mark.skipif(not cortex_m.INSTALLED, reason="gcc-arm-none-eabi or qemu-system-arm is not installed")
TUNED = {
    "windows": lambda: kernel_cases.windows(0, 12),
    "linears": kernel_cases.linears,
    "long sums": kernel_cases.long_sums,
    "roundings": kernel_cases.roundings,
    "random": lambda: graphs.random_graph(7, length=12),
}


@needs_qemu
@pytest.mark.parametrize("case", TUNED)
@pytest.mark.parametrize("core", ["m4", "m55"])
def test_the_tuned_paths_are_bit_exact_within_the_stated_stack(tmp_path, core, case):
    footprint = write_c(tmp_path, plan(TUNED[case](), M4))
    outcome = cortex_m.emulate(tmp_path, core)
    assert outcome.exact and outcome.stack <= footprint.stack_bytes


@needs_qemu
@pytest.mark.parametrize(("core", "level"), [("m3", "-O2"), ("m4", "-Os"), ("m55", "-Os")])
def test_the_plain_path_and_other_levels(tmp_path, core, level):
    footprint = write_c(tmp_path, plan(kernel_cases.windows(20), M4))
    outcome = cortex_m.emulate(tmp_path, core, level)
    assert outcome.exact and outcome.stack <= footprint.stack_bytes


@needs_gcc
@pytest.mark.parametrize(
    "make",
    [
        lambda: (kernel_cases.windows(0, 60), None),
        lambda: (kernel_cases.linears(), None),
        lambda: (kernel_cases.long_sums(), None),
        lambda: (kernel_cases.roundings(), None),
        lambda: (kernel_cases.tflite_ops(), None),
        lambda: (kernel_cases.integers(), None),
        wide_tables,
        wide_norms,
    ],
)
def test_the_plain_path_under_the_sanitisers(tmp_path, make):
    graph, sample = make()
    assert "PASSED" in self_test(write_c(tmp_path, plan(graph, M4), sample)).stdout


@needs_gcc
@pytest.mark.parametrize("target", [M4, MCU], ids=lambda target: target.name)
def test_states_scatters_and_counted_loops(tmp_path, target):
    graph = decoder(300)
    for name, footprint in {
        "delay": write_c(tmp_path / "delay", plan(stateful.delay_line(), target)),
        "decoder": write_c(tmp_path / "decoder", plan(graph, target), feed(graph, 100)),
    }.items():
        assert "PASSED" in self_test(footprint, lazy=True).stdout, name
        assert "run < 2" in (footprint.folder / "self_test.c").read_text()
