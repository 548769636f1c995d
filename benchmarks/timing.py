"""Times rivals fairly on a machine whose speed drifts, and names that machine."""

import platform
import statistics
import time
from pathlib import Path

import llvmlite.binding as llvm

_LEAST_ROUNDS, _TURN_SECONDS = 5, 0.15
_SETTLING_SECONDS = 0.02  # for the last rival's threads to stop spinning


def interleaved(functions, budget=5.0, clock=time.perf_counter):
    """The median seconds of each function in a dict. They take turns, for about `budget` seconds in all."""
    times = {name: [] for name in functions}
    rounds = max(round(budget / len(functions) / _TURN_SECONDS), _LEAST_ROUNDS)
    for function in functions.values():
        function()
    for _ in range(rounds):
        for name, function in functions.items():
            time.sleep(_SETTLING_SECONDS)
            now = clock()
            end = now + budget / rounds / len(functions)
            while now < end:
                function()
                start, now = now, clock()
                times[name].append(now - start)
    return {name: statistics.median(each) for name, each in times.items()}


def cpu_name():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.split(": ", 1)[1] for line in lines if line.startswith("model name")), platform.machine())
    return f"{name} ({llvm.get_host_cpu_name()})"
