"""`torch-tpu check`: will a model run on a target?"""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch_tpu.cli import output
from torch_tpu.cli.options import CompileOptions, ModelName, ModelOptions, SampleOptions
from torch_tpu.cli.output import Result
from torch_tpu.ir.errors import TpuError

if TYPE_CHECKING:
    from torch_tpu.cli.compiling import Compiling
    from torch_tpu.tools.inspection import Coverage

_HOST_REMEDY = "Replace it, or end the program before it with --cut-at. In Python it can run on the host."
_BREAK_REMEDY = "Remove the break, or end the program before it with --cut-at."


def check(name: ModelName, model: ModelOptions, data: SampleOptions, compiling: CompileOptions) -> Result:
    """Will it run? Lists every unsupported layer, and the FLOPs, weight bytes and fit.

    It needs no samples. Exits with 1 unless the whole model becomes one program for the target.
    """
    from collections import Counter

    from torch_tpu.cli import summaries
    from torch_tpu.cli.job import Job
    from torch_tpu.importers.onnx.errors import UnsupportedOnnx
    from torch_tpu.ir.formats.text import size_text

    try:
        subject = Job(name, data, model, compiling).model
    except UnsupportedOnnx as error:
        refused = [_problem(layer, f"ONNX {what} is not supported", error.remedy) for what, layer in error.problems]
        return _verdict({"unsupported": refused, "fits": None}, [], None)
    on_noise = subject.needs_ranges and subject.calibration_samples is None
    if on_noise:
        subject.calibrate(None)
    coverage, misfit = _coverage(subject)
    refused = [_problem(op.name, op.reason, _HOST_REMEDY) for op in coverage.host_ops]
    refused += [_problem("graph break", reason, _BREAK_REMEDY) for reason in coverage.graph_breaks]
    if not coverage.programs and not refused:
        refused = [_problem("the model", "it computes nothing", "Check that its outputs depend on its inputs.")]
    macs, weights, cycles = (
        sum(getattr(program.stats, field) for program in coverage.programs)
        for field in ("macs", "weight_bytes", "cycles")
    )
    memories, precisions = summaries.memories(coverage.programs), Counter(coverage.precisions.values())
    facts = {
        "target": subject.policy.target.name,
        "inputs": [{"name": x.name, "shape": x.shape, "dtype": x.dtype} for x in subject.inputs],
        "precisions": precisions,
        "macs": macs,
        "flops": 2 * macs,
        "weight_bytes": weights,
        "cycles": None if misfit else cycles,
        "memories": None if misfit else memories,
        "fits": not misfit,
        "misfit": misfit,
        "unsupported": refused,
        "calibrated_on_noise": on_noise,
    }
    shown = {
        "target": facts["target"],
        "inputs": ", ".join(map(str, subject.inputs)),
        "layers on the device": ", ".join(f"{count:,} {kind}" for kind, count in precisions.most_common()) or "none",
        "FLOPs": f"{2 * macs:,} ({macs:,} MACs)",
        "weights": size_text(weights),
    }
    if not misfit:
        shown |= {"memory": summaries.memories_text(memories), "modelled cycles": f"{cycles:,}"}
    notes = ["Ranges came from noise, so the figures may move a little with real samples."] * on_noise
    return _verdict(facts, [output.pairs(shown), *notes, ""], misfit)


def _coverage(subject: "Compiling") -> tuple["Coverage", str | None]:
    """With the reason why the model does not fit its target, if it would fit one with more memory."""
    import torch_tpu
    from torch_tpu.ir.target import MAX_MEMORY_BYTES

    compiled, (args, kwargs), target = subject.compiled, subject.example(), subject.policy.target
    with output.working("Compiling"):
        try:
            return torch_tpu.explain(compiled, *args, **kwargs), None
        except TpuError as error:
            sizes = [MAX_MEMORY_BYTES, *(max(memory.size, 2**28) for memory in target.memories[1:])]
            roomy = tuple(replace(memory, size=size) for memory, size in zip(target.memories, sizes, strict=True))
            subject.configure(target=replace(target, memories=roomy))
            return torch_tpu.explain(compiled, *args, **kwargs), str(error)


def _problem(layer: str, reason: str, remedy: str) -> dict[str, str]:
    return {"layer": layer, "reason": reason, "remedy": remedy}


def _verdict(facts: dict[str, Any], text: list[str], misfit: str | None) -> Result:
    refused = facts["unsupported"]
    for remedy in dict.fromkeys(problem["remedy"] for problem in refused):
        rows = [(problem["layer"], problem["reason"]) for problem in refused if problem["remedy"] == remedy]
        text += [output.table(("layer", "reason"), rows), f"Remedy: {remedy}", ""]
    causes = [f"{len(refused)} unsupported, listed above."] if refused else []
    causes += [f"It does not fit: {misfit}"] if misfit else []
    verdict = f"It will not run as one program. {' '.join(causes)}" if causes else "It will run, wholly on the device."
    return Result(facts, [*text, verdict], passed=not causes)
