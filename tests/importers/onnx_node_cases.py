"""Runs the node cases of `onnx.backend.test` through the importer, and writes the page of supported ops from them.

python -m tests.importers.onnx_node_cases
"""

import functools
import re
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx.backend.test.loader import load_model_tests

from torch_tpu.importers.onnx import from_onnx
from torch_tpu.importers.onnx.graph import to_array, to_tensor
from torch_tpu.importers.onnx.support import supported_ops
from torch_tpu.importers.onnx.upgrading import OLDEST_OPSET
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.files import write_atomically

PAGE = Path(__file__).parents[2] / "docs" / "onnx-ops.md"
# The first record another generator's numbers, and the second NumPy's float32 noise where the result is zero.
UNREPEATABLE = ("test_bernoulli", "test_dft_inverse")


@functools.cache
def cases_by_op():
    """The one-node cases of each supported op. Those that spell an op out as its function are under "expanded"."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    grouped, claimed = defaultdict(list), set(supported_ops())
    for case in cases:
        ops = [f"{node.domain}.{node.op_type}".lstrip(".") for node in case.model.graph.node]
        if claimed.issuperset(ops) and not case.name.startswith(UNREPEATABLE):
            grouped[ops[0] if len(ops) == 1 and "_expanded" not in case.name else "expanded"].append(case)
    return dict(grouped)


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def load_case(case, folder, constant_operands=False):
    """The imported model, its inputs and its outputs. With `constant_operands`, only the first input stays one."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    ((inputs, outputs),) = case.data_sets
    if constant_operands and all(port.type.HasField("tensor_type") for port in model.graph.input):
        for port, value in zip(model.graph.input[1:], inputs[1:], strict=True):
            model.graph.initializer.append(onnx.numpy_helper.from_array(as_array(value), port.name))
        inputs = inputs[:1]
    onnx.save(model, folder / "case.onnx")
    module = from_onnx(folder / "case.onnx")
    return module, [to_tensor(as_array(value).copy()) for value in inputs], [as_array(value) for value in outputs]


def check_outputs(case, results, expected):
    results = [results] if isinstance(results, torch.Tensor) else results
    for result, wanted in zip(results, expected, strict=True):
        found = to_array(result)
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), case.name
        if not result.is_floating_point():
            np.testing.assert_array_equal(found, wanted, err_msg=case.name)
            continue
        rtol = max(case.rtol, 2**-6) if result.dtype == torch.bfloat16 else case.rtol  # as onnx's own runner does
        np.testing.assert_allclose(found.astype(float), wanted.astype(float), rtol, case.atol, err_msg=case.name)


def run_case(case, folder, constant_operands=False):
    """Checks one case, and returns the variants for which it was refused."""
    try:
        module, inputs, expected = load_case(case, folder, constant_operands)
        results = module(*inputs)
    except TpuError as error:
        if listed := re.findall(r"^  (.*): at ", str(error), re.MULTILINE):
            return listed
        if "is not supported" not in str(error) and "are not supported" not in str(error):
            raise
        return [re.split(r" (?:is|are) not supported", str(error))[0].rpartition(": ")[2]]
    check_outputs(case, results, expected)
    return []


@functools.cache
def outcome(op):
    """The number of cases of `op` that pass, the number in all, and the variants refused."""
    with tempfile.TemporaryDirectory() as folder:
        refusals = [run_case(case, Path(folder)) for case in cases_by_op().get(op, [])]
    variants = {variant.removeprefix(f"{op} ").removeprefix("with ") for listed in refusals for variant in listed}
    types = {re.sub(r" as an? .*|^(to|output_dtype)=", "", v) for v in variants if re.search(" as a|^to=|dtype=", v)}
    others = {variant for variant in variants if not re.search(" as a|^to=|dtype=", variant)}
    described = sorted(others) + ([f"types {', '.join(sorted(types))}"] if types else [])
    return refusals.count([]), len(refusals), "; ".join(described)


def page():
    rows = {op: outcome(op) for op in supported_ops()}
    passed, total = (sum(row[column] for row in rows.values()) for column in (0, 1))
    opening = f"""\
This page says whether `from_onnx` reads an op. To try a whole file, run `torch-tpu check net.onnx`, which lists
every node that is refused or would stay on the host. [Importing models](importing.md#onnx) has the rest.

The {len(rows)} ops below are read in opsets {OLDEST_OPSET} to {onnx.defs.onnx_opset_version()}.
An older file is first upgraded by `onnx.version_converter`.
Any other op that the standard defines by a function, such as HannWindow or SoftmaxCrossEntropyLoss, is read as
that function's body. Ops on strings, optional values, `ai.onnx.ml` and dynamic quantisation are refused.

A *case* is one of the standard's own tests, in `onnx.backend.test` (onnx {onnx.__version__}), run in eager mode.
Of {total}, {passed} pass, and {total - passed} are refused with a `TpuError` that names the variant.
Those of Bernoulli and of the inverse DFT are left out, since they record random numbers and rounding noise.
`python -m tests.importers.onnx_node_cases` writes this page.
"""
    lines = [
        "# ONNX ops",
        "",
        opening,
        "| Op | Cases passed | Refused |",
        "|---|---|---|",
        *(f"| {op} | {f'{row[0]} of {row[1]}' if row[1] else 'no case'} | {row[2]} |" for op, row in rows.items()),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    write_atomically(PAGE, page())
