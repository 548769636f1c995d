"""Random models and targets, briefly. `python -m benchmarks.fuzz` runs ten thousand."""

import pytest
from hypothesis import given, settings

from tests.fuzzing import check_recipe, options
from tests.torch_graphs import MAKERS, recipes

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@settings(max_examples=30)
@given(recipes(), options())
def test_a_random_model_matches_eager_and_the_reference(recipe, chosen):
    check_recipe(recipe, chosen)


@pytest.mark.parametrize("maker", MAKERS, ids=lambda maker: maker.__name__)
def test_an_op_reads_every_argument(maker):
    @settings(max_examples=8)
    @given(recipes([maker], most_ops=1), options())
    def sweep(recipe, chosen):
        check_recipe(recipe, chosen, through_dynamo=False)

    sweep()
