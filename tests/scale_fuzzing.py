"""Random models whose values span six orders of magnitude. Each result is right, or warned of, or refused."""

import warnings

import torch
from hypothesis import strategies as st

import torch_tpu
from tests import torch_graphs
from tests.harness import clones, tpu, without_dynamo
from torch_tpu import Target, TpuError
from torch_tpu.diagnostics.similarity import output_similarity
from torch_tpu.ir.errors import VerifyError

SAMPLES = 48, 16  # to calibrate on, and that calibration does not see
LEAST_CENTRED_COSINE, LEAST_SQNR_DB = 0.9, 7.0  # the second sees a wrong gain
# Shares of all models. A compiler that always warned or refused would otherwise pass.
MOST = {"warned": 0.25, "refused": 0.05, "strayed": 0.03}


def recipes():
    makers = [maker for maker in torch_graphs.MAKERS if maker is not torch_graphs.on_host]
    return torch_graphs.recipes((*makers, *[torch_graphs.rescale] * 16)).filter(lambda recipe: recipe.lines)


def options():
    schemes = st.sampled_from(["asymmetric", "asymmetric", "symmetric", "power_of_two"])
    return st.fixed_dictionaries({"target": st.just(Target.preset("edge")), "scheme": schemes})


def assert_few_excused(outcomes):
    """A short run may have one more of each."""
    assert all(outcomes[excuse] <= share * outcomes.total() + 1 for excuse, share in MOST.items()), outcomes


def check_recipe(recipe, chosen, through_dynamo=True):
    """Returns "passed", "warned" or "refused"; or "strayed", if it is right on the calibration data alone."""
    model, _ = recipe.build()
    seen, unseen = ([recipe.fresh_inputs() for _ in range(count)] for count in SAMPLES)
    compiled = (tpu if through_dynamo else without_dynamo)(model, **chosen)
    with torch.no_grad(), warnings.catch_warnings(record=True, action="always") as caught:
        try:
            with torch_tpu.calibrate(compiled):
                _results(compiled, seen)
            wrong, strayed = (_wrong(_results(model, data), _results(compiled, data)) for data in (seen, unseen))
        except VerifyError:
            raise
        except TpuError:
            return "refused"
    if any(_is_of_accuracy(str(warning.message)) for warning in caught):
        return "warned"
    assert not wrong, f"wrong without a warning: {wrong}"
    return "strayed" if strayed else "passed"


def _is_of_accuracy(message):
    return message.startswith("torch_tpu") and "on the host" not in message


def _results(model, samples):
    """Each output, over all samples."""
    outputs = zip(*(model(*clones(inputs)) for inputs in samples), strict=True)
    return [torch.cat([torch.atleast_1d(y) for y in each]).numpy() for each in outputs]


def _wrong(expected, actual):
    found = map(output_similarity, map(str, range(len(expected))), expected, actual)
    return [y for y in found if y.centred_cosine < LEAST_CENTRED_COSINE or y.sqnr_db < LEAST_SQNR_DB]
