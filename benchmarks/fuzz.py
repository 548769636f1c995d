"""Runs seeded random PyTorch models against eager and the reference, and prints each that fails.

python -m benchmarks.fuzz --graphs 10000
python -m benchmarks.fuzz --graphs 1000 --scales
"""

import argparse
import sys
import time
import traceback
import warnings
from collections import Counter

import torch
from hypothesis import HealthCheck, Phase, given, seed, settings

from tests import fuzzing, scale_fuzzing

CHUNK = 250
DYNAMO_SHARE = 25  # one graph in this many enters through torch.compile, and the others at the backend


def _brief(chosen):
    target = chosen["target"]
    return {**chosen, "target": f"{target.name}, {target.local.size} bytes, {target.lanes} lanes, {target.rounding}"}


def run_chunk(fuzzer, number, count, shrink):
    """Counts the outcomes of `count` different graphs, which the chunk's number decides."""
    outcomes, seen = Counter(), set()
    phases = [Phase.generate, Phase.shrink][: 1 + shrink]

    class Enough(BaseException):
        pass

    @seed(number)
    @settings(
        max_examples=100 * count, deadline=None, database=None, phases=phases, suppress_health_check=[*HealthCheck]
    )
    @given(fuzzer.recipes(), fuzzer.options())
    def run(recipe, chosen):
        opening = recipe.inputs, recipe.lines[:1]  # Hypothesis tries many variants of a graph, and one is enough
        if shrink:
            fuzzer.check_recipe(recipe, chosen, through_dynamo=False)
        elif recipe.lines and opening not in seen:
            seen.add(opening)
            try:
                outcomes[fuzzer.check_recipe(recipe, chosen, len(seen) % DYNAMO_SHARE == 0)] += 1
            except Exception:
                outcomes["failed"] += 1
                print(f"# Chunk {number}{recipe}options = {_brief(chosen)}\n{traceback.format_exc(-3)}", flush=True)
            if len(seen) == count:
                raise Enough

    try:
        run()
    except Enough:
        torch._dynamo.reset()
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--graphs", type=int, default=10_000)
    parser.add_argument(
        "--first", type=int, default=0, help=f"the first chunk; each has {CHUNK} graphs and its own seed"
    )
    parser.add_argument("--shrink", action="store_true", help="stop at the first failure, and make it smaller")
    parser.add_argument("--scales", action="store_true", help="span six orders of magnitude, under default options")
    given_options = parser.parse_args()
    fuzzer = scale_fuzzing if given_options.scales else fuzzing
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    total, start = Counter(), time.process_time()
    for number, done in enumerate(range(0, given_options.graphs, CHUNK), given_options.first):
        outcomes = run_chunk(fuzzer, number, min(CHUNK, given_options.graphs - done), given_options.shrink)
        total += outcomes
        print(f"chunk {number}: {dict(outcomes)}", flush=True)
    print(f"{total.total():,} graphs in {time.process_time() - start:.0f} s of CPU: {dict(total)}")
    fuzzer.assert_few_excused(total)
    sys.exit(bool(total["failed"]))


if __name__ == "__main__":
    main()
