"""Nested calls and results."""

import collections
import dataclasses
import json
import math

import numpy as np
import pytest
import torch

from torch_tpu.ir import nesting
from torch_tpu.ir.errors import TpuError

A, B, C = (np.full(2, i) for i in range(3))
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Result:
    loss: object
    logits: object
    states: object


def through_json(value):
    flat = nesting.flatten(value)
    spec = json.loads(json.dumps(flat.spec, allow_nan=False))
    nesting.check_spec(spec, len(flat.leaves), call=False)
    return nesting.rebuild(spec, flat.names)


def test_a_result_keeps_its_nesting_and_names_its_leaves():
    assert through_json(A) == "output"
    assert through_json((A, [B, None, -math.inf, "x"])) == ("output.0", ["output.1.0", None, -math.inf, "x"])
    assert through_json({"a": {0: A}, "a.0": B}) == {"a": {0: "a.0"}, "a.0": "a.0_"}
    assert repr(through_json(Pair(A, 1))) == "Pair(left='left', right=1)"
    assert through_json(torch.ones(2, 2).max(0)).indices == "indices"
    record = through_json(Result(None, A, (B,)))
    assert record.logits == record["logits"] == record[0] == "logits" and record.states == ("states.0",)
    assert record.loss is None and not hasattr(record, "other")


def test_what_cannot_be_held_is_refused_by_path():
    endless = []
    endless.append(endless)
    for value, message in (({"cache": object()}, "cache is a object"), ({(1, 2): A}, "keys"), (endless, "deep")):
        with pytest.raises(TpuError, match=message):
            nesting.flatten(value)


FLAT = nesting.flatten_call(([A, B], 2), {"flag": True, "mask": C}, ["pair", "n", "mask", "flag"])


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        (([A, B], 2), {"mask": C, "flag": True}),
        (((A, B), 2, C), {}),
        (([A, B],), {"mask": C}),
        ((A, B, C), {}),
        ((), {"mask": C, "pair.1": B, "pair.0": A}),
    ],
)
def test_a_call_binds_nested_in_order_or_by_name(args, kwargs):
    assert [x[0] for x in nesting.bind(FLAT.spec, FLAT.names, args, kwargs)] == [0, 1, 2]


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        (([A, B], 3, C), {}, "fixed at 2"),
        (([A, B], C), {}, "fixed at 2"),
        (([A, B], 2, C), {"flag": False}, "fixed at True"),
        (([A], 2, C), {}, "list of 2 items"),
        (([A, B], 2), {}, "got no mask"),
        (([A, B], 2), {"maks": C}, "Did you mean 'mask'"),
        (([A, B], 2, C), {"mask": C}, "given twice"),
        ((A, B, C, A, B), {}, "got 5 positional"),
    ],
)
def test_a_wrong_call_is_explained(args, kwargs, message):
    with pytest.raises(TpuError, match=message):
        nesting.bind(FLAT.spec, FLAT.names, args, kwargs)


@pytest.mark.parametrize(
    "spec",
    [3, {}, {"port": 1}, {"port": True}, {"tuple": "ab"}, {"float": "x"}, {"constant": []}, {"dict": [[[], {}]]}],
)
def test_a_bad_spec_is_refused(spec):
    with pytest.raises(TpuError):
        nesting.check_spec(spec, 1, call=False)
