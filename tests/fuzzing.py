"""Holds one random model to eager in f32 and in integers, and the device's integers to the reference's."""

import re
import warnings
from dataclasses import replace

import numpy as np
import torch
from hypothesis import strategies as st

import torch_tpu
from tests.harness import clones, tpu, without_dynamo
from tests.torch_graphs import HOST_OPS, new_scope, recipes
from torch_tpu import Target, TpuError
from torch_tpu.backend.session import session_of
from torch_tpu.compiler.pipeline import DeviceStage
from torch_tpu.device_sim import reference
from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import ROUNDINGS
from torch_tpu.tools.inspection import inspect_call

__all__ = ["assert_few_excused", "check_recipe", "options", "recipes"]

# The refusals that a valid model may meet. Each names the layer and a remedy.
REFUSALS = ("inputs cancel", "one integer scale", "differ too much in size")
MOST_REFUSED = 0.02  # of all models. A compiler that refused every one would otherwise pass


@st.composite
def options(draw):
    target = Target.preset(draw(st.sampled_from(["tiny", "edge", "mcu"])))
    target = target.with_local_memory(draw(st.sampled_from([4608, 5000, 3000, 6144, 8192, 32768, 131072])))
    return {
        "target": replace(target, lanes=2 ** draw(st.integers(0, 5)), rounding=draw(st.sampled_from(ROUNDINGS))),
        "precision": draw(st.sampled_from(["auto", "int8", "int16", "w4a8"])),
        "scheme": draw(st.sampled_from(["asymmetric", "symmetric", "power_of_two"])),
    }


def assert_few_excused(outcomes):
    """`outcomes` counts what `check_recipe` returned. A short run may have one refusal."""
    refused = sum(outcomes[words] for words in REFUSALS)
    assert outcomes["passed"] and refused <= max(MOST_REFUSED * outcomes.total(), 1), f"too many refusals: {outcomes}"


def check_recipe(recipe, chosen, through_dynamo=True):
    """Returns "passed", or the words of the refusal. A target that is too small gets the memory that is asked for."""
    model, inputs = recipe.build()
    make = tpu if through_dynamo else without_dynamo
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        try:
            _check_run(recipe, model, inputs, make(model, target=chosen["target"]), noise=1e-6, weight_noise=1e-6)
            with torch_tpu.calibrate(compiled := make(model, **chosen), method="minmax"):
                compiled(*clones(inputs))
            step = 2**-6 if chosen["scheme"] == "power_of_two" else 2**-7
            _check_run(recipe, model, inputs, compiled, step, step * (16 if chosen["precision"] == "w4a8" else 1))
        except TpuError as error:
            if need := re.search(r"needs ([\d,]+) bytes of \w+ memory for its smallest tile", str(error)):
                larger = chosen["target"].with_local_memory(int(need[1].replace(",", "")))
                assert larger.local.size > chosen["target"].local.size, "the size that it asked for is not enough"
                return check_recipe(recipe, {**chosen, "target": larger}, through_dynamo)
            if refusal := next((words for words in REFUSALS if words in str(error)), None):
                return refusal
            raise
    return "passed"


def _check_run(recipe, model, inputs, compiled, noise, weight_noise):
    call, results = inspect_call(session_of(compiled), inputs, {})
    assert all(op.reason.startswith(HOST_OPS) for op in call.host_ops), call.host_ops
    for visit in call.visits:
        steps = [step._replace(run=_checked(step.run)) for step in visit.variant.compiled.steps]
        replace(visit.variant.compiled, steps=steps)(visit.inputs)
    written = clones(inputs)
    expected = [*model(*written), *written]
    probes = [_disturbed(recipe, model, inputs, noise, weight_noise) for _ in range(4)]
    for place, (got, want) in enumerate(zip([*results, *call.args], expected, strict=True)):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        spread = max(_rms(probe[place] - want) for probe in probes)
        allowed = 8 * spread + 4 * noise * want.abs().max().item() + 1e-7
        assert _rms(got - want) <= allowed, f"result {place} is off by {_rms(got - want):.3g}, past {allowed:.3g}"


def _rms(x):
    return x.double().square().mean().sqrt().item()


def _disturbed(recipe, model, inputs, noise, weight_noise):
    """Eager's results with every tensor off by a step of the precision: how far the model itself magnifies errors."""

    def shake(x, size):
        return x.add_((torch.rand_like(x) - 0.5) * (size * x.abs().max()))

    weights = [(weight, weight.clone()) for weight in model.parameters()]
    scope = new_scope(m=model, **{f"v{number}": shake(x.clone(), noise) for number, x in enumerate(inputs)})
    for weight, _ in weights:
        shake(weight, weight_noise)
    for line in recipe.lines:
        exec(line, scope)
        if 0 not in (y := scope[line.partition(" ")[0]]).stride():
            shake(y, noise)
    for weight, original in weights:
        weight.copy_(original)
    return [scope[name] for name in (*recipe.outputs, *(f"v{number}" for number in range(len(inputs))))]


def _checked(stage):
    """The stage in checked mode, held to the reference bit for bit unless it does arithmetic in float."""
    if not isinstance(stage, DeviceStage):
        return stage

    def run(inputs):
        arrays = [x.numpy() for x in inputs]
        results = stage.program._device.run(arrays, checked=True)
        computing = [op for op in stage.graph.ops if not isinstance(op, ops.Movement | ops.Convert)]
        exact = not any(x.dtype.is_float for op in computing for x in op.inputs)
        for got, want in zip(results, reference.run(stage.graph, arrays) if exact else stage(inputs), strict=True):
            np.testing.assert_array_equal(got, want)
        return list(map(torch.from_numpy, results))

    return run
