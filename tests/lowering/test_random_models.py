"""Random models and targets, briefly. `python -m benchmarks.fuzz` runs ten thousand."""

from collections import Counter

import pytest
from hypothesis import given, settings

from tests import fuzzing, scale_fuzzing
from tests.torch_graphs import MAKERS, recipes

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def sweep(fuzzer, models, count, through_dynamo):
    outcomes = Counter()

    @settings(max_examples=count)
    @given(models, fuzzer.options())
    def check(recipe, chosen):
        outcomes[fuzzer.check_recipe(recipe, chosen, through_dynamo)] += 1

    check()
    fuzzer.assert_few_excused(outcomes)


def test_a_random_model_matches_eager_and_the_reference():
    sweep(fuzzing, recipes(), 30, through_dynamo=True)


def test_a_model_whose_scales_span_six_orders_is_right_or_warned_of_or_refused():
    sweep(scale_fuzzing, scale_fuzzing.recipes(), 30, through_dynamo=False)


@pytest.mark.parametrize("maker", MAKERS, ids=lambda maker: maker.__name__)
def test_an_op_reads_every_argument(maker):
    sweep(fuzzing, recipes([maker], most_ops=1), 8, through_dynamo=False)
