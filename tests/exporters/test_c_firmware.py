"""What firmware needs of an exported folder: names, C++, an arena of its own, hooks, and builds that stay right."""

import shutil

import numpy as np
import pytest

from tests import stateful
from tests.exporters.c_build import needs_gcc
from tests.exporters.cortex_m import INSTALLED, run
from tests.planned import small_cnn
from torch_tpu.device_sim import reference
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.target import Target
from torch_tpu.lowering.planning import plan
from torch_tpu.program import Program

pytestmark = needs_gcc
M4 = Target.preset("cortex-m4")
APPLICATION = """
#include <cstdio>
#include <cstring>
#include "wake/wake.h"
#include "stream/stream.h"

static uint64_t arena[(WAKE_ARENA_BYTES > STREAM_ARENA_BYTES ? WAKE_ARENA_BYTES : STREAM_ARENA_BYTES) / 8];
static const char *names[] = WAKE_LAYER_NAMES;
static int hooked;

void on_layer(int layer) { hooked += layer < WAKE_LAYER_COUNT && names[layer][0]; }

int main() {
    static uint8_t image[WAKE_INPUT0_COUNT], scores[WAKE_OUTPUT0_COUNT];
    static int32_t frame[STREAM_INPUT0_COUNT], heard[STREAM_OUTPUT0_COUNT];
    for (int step = 0; step < 6; step++) {
        if (step == 4) stream_reset();
        for (int32_t &value : frame) value = 40 * step;
        if (stream_run_in(arena, frame, heard) || wake_run_in(arena, image, scores)) return 1;
        std::memset(arena, 0xAB, sizeof arena);
        for (int32_t value : heard) std::printf("%d ", (int)value);
    }
    for (uint8_t value : scores) std::printf("%d ", value);
    std::printf("%d", hooked);
}
"""


def cnn():
    return Program(plan(small_cnn(dtype="uint8"), M4))


@pytest.mark.skipif(not (shutil.which("g++") and shutil.which("make")), reason="g++ or make is not installed")
def test_two_models_share_an_arena_in_one_cpp_program(tmp_path):
    graph, wake = stateful.delay_line(), cnn()
    wake.to_c(tmp_path / "wake", name="wake")
    Program(plan(graph, Target.preset("mcu"))).to_c(tmp_path / "stream", name="stream")
    flags = "-DWAKE_HOOK=on_layer -DWAKE_NO_STATIC_ARENA -DWAKE_WEIGHTS='__attribute__((section(\".qspi\")))'"
    run("make", "-C", "wake", "libwake.a", f"CFLAGS={flags}", cwd=tmp_path)
    run("make", "-C", "stream", "libstream.a", "CFLAGS=", cwd=tmp_path)
    (tmp_path / "main.cpp").write_text(APPLICATION)
    libraries = ["-Wl,--whole-archive", "wake/libwake.a", "stream/libstream.a", "-Wl,--no-whole-archive"]
    run("g++", "-Wall", "-Werror", "-DWAKE_HOOK=on_layer", "main.cpp", *libraries, cwd=tmp_path)
    wanted, states = [], []
    for step in range(6):
        states = graph.first_inputs([]) if step in (0, 4) else states
        heard, *states = reference.run(graph, [np.full((1, 1, 8), 40 * step, np.int32), *states])
        wanted += heard.ravel().tolist()
    wanted += [*wake(np.zeros((1, 3, 12, 12), np.uint8)).ravel().tolist(), 6 * 7]
    assert list(map(int, run("./a.out", cwd=tmp_path).stdout.split())) == wanted
    sections = run("size", "-A", "wake/libwake.a", cwd=tmp_path).stdout.split("\n")
    sizes = [line.split()[:2] for line in sections if line.startswith((".bss", ".qspi"))]
    assert {name for name, size in sizes if size != "0"} == {".qspi"}


@pytest.mark.skipif(not (INSTALLED and shutil.which("make")), reason="gcc-arm-none-eabi or make is not installed")
def test_a_cross_build_after_a_host_build_has_no_host_object(tmp_path):
    cnn().to_c(tmp_path)
    run("make", "test", "libmodel.a", "CFLAGS=", cwd=tmp_path)
    cross = ["libmodel.a", "CC=arm-none-eabi-gcc", "AR=arm-none-eabi-ar", "CFLAGS=-mcpu=cortex-m55 -mfloat-abi=hard"]
    run("make", *cross, cwd=tmp_path)
    assert run("arm-none-eabi-readelf", "-h", "libmodel.a", cwd=tmp_path).stdout.count(" ARM\n") == 5
    assert "gcc" not in run("make", *cross, cwd=tmp_path).stdout


@pytest.mark.skipif(not shutil.which("cmake"), reason="cmake is not installed")
def test_cmake_takes_the_folder_as_a_subdirectory_of_a_zephyr_application(tmp_path):
    cnn().to_c(tmp_path / "wake", name="wake")
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.13)\nproject(app C)\nadd_custom_target(zephyr_generated_headers)\n"
        "add_library(zephyr_interface INTERFACE)\ntarget_compile_options(zephyr_interface INTERFACE -DBOARD_FLAG)\n"
        "add_subdirectory(wake)\nadd_executable(app wake/self_test.c)\ntarget_link_libraries(app PRIVATE wake)\n"
    )
    run("cmake", "-B", "build", "-DWAKE_OPTIMISATION=-O0", cwd=tmp_path)
    assert "-DBOARD_FLAG" in run("cmake", "--build", "build", "-v", cwd=tmp_path).stdout
    assert "PASSED" in run("build/app", cwd=tmp_path).stdout


@pytest.mark.parametrize("name", ["", "2go", "wake-word", "../up", "tpu_port", "String", "self_test", "a" * 41, "é"])
def test_a_name_that_c_cannot_take_is_refused(tmp_path, name):
    with pytest.raises(TpuError, match="name="):
        cnn().to_c(tmp_path / "c", name=name)
    assert not list(tmp_path.iterdir())


def test_a_users_port_stays_and_their_makefile_is_not_replaced(tmp_path):
    cnn().to_c(tmp_path)
    port = (tmp_path / "tpu_port.c").read_text() + "/* mine */\n"
    (tmp_path / "tpu_port.c").write_text(port)
    cnn().to_c(tmp_path)
    (tmp_path / "Makefile").write_text("mine:\n")
    with pytest.raises(TpuError, match="Makefile"):
        cnn().to_c(tmp_path, name="other")
    assert (tmp_path / "tpu_port.c").read_text() == port and not (tmp_path / "other.h").exists()
