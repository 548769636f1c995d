"""Plans of int8 programs at batch 1: traffic, arena, modelled cycles, and the time that planning takes.

    python -m benchmarks.planning FOLDER [--only TABLE ...] [--programs FOLDER] [--unchecked]

FOLDER is an image folder, as `benchmarks/datasets.py` describes; four images calibrate each model. ResNets, ViT and
DistilBERT come from the Hugging Face hub. `--programs` keeps the programs, so that the next run needs no torch. Each
plan in a table with a "Checked" column runs in checked mode, and must equal the reference bit for bit. The
exit status is 1 if a goal is missed. `benchmarks/allocation.py` measures the allocator alone.
"""

import argparse
import dataclasses
import functools
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.timing import cpu_name
from torch_tpu.device_sim import reference
from torch_tpu.device_sim.device import Device
from torch_tpu.device_sim.timeline import timeline
from torch_tpu.ir import cost, ops
from torch_tpu.ir.executable import OBJECTIVES
from torch_tpu.ir.formats import program_file
from torch_tpu.ir.formats.command_words import encode_commands
from torch_tpu.ir.graph import Graph, Scan
from torch_tpu.ir.packing import parameter_layout
from torch_tpu.ir.target import Target
from torch_tpu.lowering.planning.pipeline import plan, plan_by_layer

# Arena bytes and MB of DDR traffic, recorded with TPU-MLIR 1.30.2's defaults for BM1684X, CV183x and CV181x.
TPU_MLIR = {
    ("resnet18", "large"): (782_336, 12.97),
    ("resnet18", "edge"): (301_056, 13.18),
    ("resnet18", "tiny"): (602_112, 17.19),
    ("resnet50", "large"): (856_064, 28.40),
    ("resnet50", "edge"): (2_207_744, 46.60),
    ("resnet50", "tiny"): (2_007_040, 66.14),
}
ZOO = (
    *("resnet18", "resnet50", "mobilenet_v2", "mobilenet_v3", "efficientnet_b0", "densenet121", "inception_v3"),
    *("squeezenet", "shufflenet_v2", "regnet_y_400mf", "r3d_18", "deeplab_v3", "ssdlite", "detector", "embedder"),
    *("unet", "super_resolution"),
)


class Bench:
    def __init__(self, images, programs, checks):
        self._images, self._programs, self._checks = images, programs, checks

    @functools.lru_cache(1)  # noqa: B019
    def graph(self, name):
        path = self._programs / f"{name}.tpu"
        if not path.exists():
            from benchmarks import planning_models

            planning_models.program(name, self._images).save(path)
        return program_file.read(path).graph

    @functools.lru_cache(1)  # noqa: B019
    def _truth(self, graph):
        rng = np.random.default_rng(0)
        arrays = [
            rng.standard_normal(port.shape, np.float32)
            if port.is_float
            else rng.integers(0, min(port.tensor.type.qmax, 999) + 1, port.shape).astype(port.dtype)
            for port in graph.inputs
        ]
        return arrays, reference.run(graph, arrays)

    def verdict(self, executable, *goals):
        """The last two cells of a row."""
        exact = True
        if self._checks:
            arrays, expected = self._truth(executable.graph)
            exact = all(map(np.array_equal, Device(executable).run(arrays, checked=True), expected))
        return ("exact" if exact else "WRONG") if self._checks else "not run", goal(exact, *goals)


def goal(*conditions):
    return "met" if all(conditions) else "MISSED"


def timed_plan(graph, target, **options):
    start = time.process_time()
    return plan(graph, Target.preset(target), **options), time.process_time() - start


def roofline_ratio(stats):
    return f"{stats.cycles / stats.roofline_cycles:.2f}"


def against_tpu_mlir(bench):
    """Traffic and arena against TPU-MLIR, whose arena leaves out the input on the two small chips. Ours counts it."""
    yield (
        *("Model", "Target", "Groups", "DDR MB", "TPU-MLIR's", "Saved", "Arena bytes", "TPU-MLIR's"),
        *("Cycles ÷ roofline", "Planning s", "Checked", "Goal"),
    )
    for (name, target), (arena, traffic) in TPU_MLIR.items():
        executable, seconds = timed_plan(bench.graph(name), target)
        stats, deep = executable.stats, name == "resnet50"
        saved = 1 - stats.ddr_bytes / 1e6 / traffic
        goals = [saved >= (0.2 if deep and target != "large" else 0), stats.arena_bytes <= arena, seconds < 5]
        if deep and target == "edge":
            goals.append(stats.cycles <= 1.2 * stats.roofline_cycles)
        yield (
            *(name, target, stats.groups, f"{stats.ddr_bytes / 1e6:.2f}", f"{traffic:.2f}", f"{saved:.0%}"),
            *(f"{stats.arena_bytes:,}", f"{arena:,}", roofline_ratio(stats), f"{seconds:.1f}"),
            *bench.verdict(executable, *goals),
        )


def zoo(bench):
    """The zoo on `edge`. Gains are over one layer at a time."""
    yield (
        *("Model", "Gain in cycles", "Gain in traffic", "Arena bytes"),
        *("Arena ÷ peak live", "Planning s", "Checked", "Goal"),
    )
    for name in ZOO:
        executable, seconds = timed_plan(bench.graph(name), "edge")
        stats, baseline = executable.stats, plan_by_layer(executable.graph, executable.target).stats
        waste = stats.arena_bytes / stats.arena_lower_bound
        yield (
            name,
            *(f"{baseline.cycles / stats.cycles:.2f}×", f"{baseline.ddr_bytes / stats.ddr_bytes:.2f}×"),
            *(f"{stats.arena_bytes:,}", f"{waste:.3f}", f"{seconds:.1f}", *bench.verdict(executable, waste <= 1.05)),
        )


def compute_cycles(op, target):
    """The least that the compute engine takes for an op: one command, or one a step for each op of a scan's body."""
    if isinstance(op, Scan):
        return op.steps * sum(compute_cycles(inner, target) for inner in op.body.ops)
    return (
        0 if isinstance(op, ops.Movement) else cost.tile_cycles(cost.compute_rate(op, target), op.output.shape, target)
    )


def floor_cycles(graph, target):
    """The least for any plan that runs the ops in order, even if all of local memory held weights ahead of time."""
    rate, ahead = target.memories[0].bytes_per_cycle, target.local.size
    parts = [op.body.ops if isinstance(op, Scan) else [op] for op in graph.ops]
    loaded = np.cumsum([0, *(sum(parameter_layout(op).nbytes for op in part) for part in parts)])
    done = np.zeros(len(loaded))
    for count, op in enumerate(graph.ops, 1):
        waiting = done[:count] + (loaded[count] - loaded[:count] - ahead) / rate
        done[count] = max(done[count - 1] + compute_cycles(op, target), loaded[count] / rate, waiting.max())
    return done[-1]


def floors(bench):
    """What the hardware forces on `edge`, as multiples of the roofline. The goal is 1.15 times the busiest engine."""
    yield "Model", "Compute alone", "Floor", "Plan", "Plan ÷ floor", "Floor ÷ busiest", "Plan ÷ busiest", "Goal"
    for name in (*ZOO, "lstm_1000"):
        executable = plan(graph := bench.graph(name), target := Target.preset("edge"))
        cycles, roofline, times = executable.stats.cycles, executable.stats.roofline_cycles, timeline(executable)
        compute, floor = sum(compute_cycles(op, target) for op in graph.ops), floor_cycles(graph, target)
        busiest = np.bincount(times.engine, times.busy).max()
        ratios = (
            compute / roofline,
            floor / roofline,
            cycles / roofline,
            cycles / floor,
            floor / busiest,
            cycles / busiest,
        )
        yield name, *(f"{ratio:.2f}" for ratio in ratios), goal(cycles <= 1.15 * busiest)


def objectives(bench):
    """ResNet-50 under each objective. The goal is that none is worse than the default on its own measure."""
    yield "Target", "Objective", "Million cycles", "DDR MB", "Arena bytes", "All RAM", "Planning s", "Checked", "Goal"
    for target in ("tiny", "mcu"):
        plans = [timed_plan(bench.graph("resnet50"), target, objective=objective) for objective in OBJECTIVES]
        for (executable, seconds), measure in zip(plans, ("cycles", "ddr_bytes", "arena_bytes"), strict=True):
            stats, default = executable.stats, plans[0][0].stats
            yield (
                *(target, executable.objective, f"{stats.cycles / 1e6:.2f}", f"{stats.ddr_bytes / 1e6:.2f}"),
                *(f"{stats.arena_bytes:,}", f"{stats.arena_bytes + sum(executable.memory_bytes[1:]):,}"),
                f"{seconds:.1f}",
                *bench.verdict(executable, getattr(stats, measure) <= getattr(default, measure)),
            )


def sequences(bench):
    """Transformers and a two-layer LSTM, by tokens or steps. The LSTM's commands at most double from 10 to 1,000."""
    yield "Model", "Target", "Cycles ÷ roofline", "Arena bytes", "Command bytes", "Planning s", "Checked", "Goal"
    sizes = {}
    for name in ("vit", "distilbert_64", "distilbert_512", "lstm_10", "lstm_1000"):
        for target in ("edge", "tiny"):
            executable, seconds = timed_plan(bench.graph(name), target)
            size = sizes[name, target] = encode_commands(executable.commands).nbytes
            yield (
                *(name, target, roofline_ratio(executable.stats), f"{executable.stats.arena_bytes:,}", f"{size:,}"),
                f"{seconds:.1f}",
                *bench.verdict(executable, name != "lstm_1000" or size <= 2 * sizes["lstm_10", target]),
            )


def deepened(graph, copies):
    """A ResNet with its second block, from one residual sum to the next, run `copies` more times."""
    sums = [index for index, op in enumerate(graph.ops) if op.kind == "weighted_sum"]
    head, block, tail = graph.ops[: sums[0] + 1], graph.ops[sums[0] + 1 : sums[1] + 1], graph.ops[sums[0] + 1 :]
    added, last = [], head[-1].output
    for copy in range(copies):
        twins = {head[-1].output: last}
        for op in block:
            last = twins[op.output] = dataclasses.replace(op.output, name=f"{op.output.name}.{copy}")
            added.append(dataclasses.replace(op, inputs=tuple(twins[x] for x in op.inputs), outputs=(last,)))
    rest = [
        dataclasses.replace(op, inputs=tuple(last if x is head[-1].output else x for x in op.inputs)) for op in tail
    ]
    return Graph(graph.inputs, (*head, *added, *rest), graph.outputs)


def scaling(bench):
    """ResNet-50 on `edge`, with one block repeated. The goal is at most 1.5 times the first row's time for each op."""
    yield "Ops", "Planning s", "ms an op", "Goal"
    first = None
    for copies in (44, 107, 232, 482):
        graph = deepened(bench.graph("resnet50"), copies)
        seconds = timed_plan(graph, "edge")[1]
        first = first or seconds / len(graph.ops)
        each = seconds / len(graph.ops)
        yield f"{len(graph.ops):,}", f"{seconds:.1f}", f"{1000 * each:.1f}", goal(each <= 1.5 * first)


def full_hd(bench):
    """The U-Net on a 1080 × 1920 input."""
    yield "Target", "Commands", "Cycles ÷ roofline", "DDR MB", "Arena MB", "Planning s", "Checked", "Goal"
    executable, seconds = timed_plan(bench.graph("unet_1080p"), "tiny")
    stats = executable.stats
    yield (
        *("tiny", f"{stats.commands:,}", roofline_ratio(stats), f"{stats.ddr_bytes / 1e6:.0f}"),
        *(f"{stats.arena_bytes / 1e6:.0f}", f"{seconds:.1f}", *bench.verdict(executable)),
    )


TABLES = {table.__name__: table for table in (against_tpu_mlir, zoo, floors, objectives, sequences, scaling, full_hd)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=TABLES, default=list(TABLES), help="which tables to print")
    parser.add_argument("--programs", type=Path, help="a folder that keeps the models' programs")
    parser.add_argument("--unchecked", action="store_true", help="plan, but do not run")
    options, missed = parser.parse_args(), False
    print(f"{cpu_name()}. Planning times are CPU seconds, on one core.")
    with tempfile.TemporaryDirectory() as scratch:
        programs = options.programs or Path(scratch)
        programs.mkdir(parents=True, exist_ok=True)
        bench = Bench(options.folder, programs, not options.unchecked)
        for name in options.only:
            rows = TABLES[name](bench)
            columns = next(rows)
            print(f"\n{TABLES[name].__doc__}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
            for row in rows:
                missed |= row[-1] != "met"
                print(f"| {' | '.join(map(str, row))} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
