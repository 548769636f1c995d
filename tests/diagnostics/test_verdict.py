"""The verdict names the cause, and the code that it offers mends it."""

import pytest
import torch
from torch import nn

import torch_tpu
from tests.harness import Model, tpu
from tests.planted import chain, pictures, with_outlier
from torch_tpu.diagnostics.report_ranges import extremes
from torch_tpu.diagnostics.verdict import verdict_on
from torch_tpu.ir.precisions import LADDER

pytestmark = pytest.mark.filterwarnings("ignore:torch_tpu")


def judged(model, samples, x, method="auto", **options):
    """The verdict, and a function that runs its code on `batches` and gives the next verdict."""
    options = {"precision": "int8", "equalise": False, **options}
    with torch_tpu.calibrate(compiled := tpu(model, **options), method=method) as table:
        compiled(samples)
    scope = {"torch": torch, "torch_tpu": torch_tpu, "model": model, "compiled": compiled, "options": options}
    verdict = verdict_on(torch_tpu.compare(compiled, x), LADDER, extremes(table))

    def mended(batches):
        scope.update(table=table, batches=batches, x=x)
        exec(verdict.code, scope)
        return verdict_on(torch_tpu.compare(scope["compiled"], x), LADDER, {})

    return verdict, mended


@pytest.mark.parametrize(("scale", "cause"), [(0.15, "are clipped"), (255, "range is unused")])
def test_calibration_on_other_data(scale, cause):
    verdict, mended = judged(chain(2), scale * pictures(), pictures())
    assert verdict.grade == "bad" and verdict.culprits[0].layer.kind == "input" and cause in verdict.culprits[0].cause
    assert "calibration data is unlike this input" in verdict.advice
    assert mended([pictures()]).grade == "good"


def test_a_method_that_cuts_off_what_matters():
    x = pictures(16)
    x[0, 0, 5, 5] = 300
    verdict, mended = judged(chain(1), x, x[:1], method="percentile")
    assert verdict.grade == "bad" and "its method cut them off" in verdict.advice
    assert mended([x]).grade != "bad"


@pytest.mark.parametrize(("fault", "cause"), [("weights", "Its weights"), ("output", "Its channels differ")])
def test_a_layer_that_needs_more_bits(fault, cause):
    verdict, mended = judged(with_outlier(fault), x := pictures(), x, method="minmax")
    assert verdict.grade == "bad" and verdict.culprits[0].layer.name == "conv2"
    assert verdict.culprits[0].cause.startswith(cause)
    assert mended([x]).grade != "bad"


def test_a_model_that_takes_another_path_blames_no_layer():
    model = Model(lambda m, x: m.net(x if torch.compiler.is_compiling() else -x), net=nn.Linear(10, 10))
    verdict, _ = judged(model, x := pictures(), x)
    assert verdict.grade == "bad" and not verdict.culprits and "another path" in verdict.advice
