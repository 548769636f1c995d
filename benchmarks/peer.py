"""The peers: ONNX Runtime's fastest static int8 that does not saturate on this CPU, and OpenVINO on the same files.

There are three per-channel forms. Without VNNI, ONNX Runtime multiplies u8 by s8 with an instruction that clips each
sum of two products to 16 bits, so that form gives wrong sums there. `reduce_range` avoids the clipping by using only 7
bits of each weight, and u8 × u8 by using slower instructions. `saturates` finds out by trying the largest products.

A transformer can be quicker with only its matrix products quantised, so each form has a "-matmul" variant too.
"""

import functools
import logging
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime import quantization
from onnxruntime.quantization.shape_inference import quant_pre_process

from benchmarks.timing import interleaved


class Form(NamedTuple):
    weights: quantization.QuantType
    reduce_range: bool
    largest_weight: np.integer
    op_types: tuple[str, ...] = ()  # that are quantised; by default all that can be


FORMS = {
    "u8s8": Form(quantization.QuantType.QInt8, False, np.int8(127)),
    "u8s7": Form(quantization.QuantType.QInt8, True, np.int8(64)),
    "u8u8": Form(quantization.QuantType.QUInt8, False, np.uint8(255)),
}
MATMUL_ONLY = "-matmul"
FORMS |= {name + MATMUL_ONLY: form._replace(op_types=("MatMul", "Gemm")) for name, form in FORMS.items()}


@functools.cache
def saturates(form):
    """Whether this CPU gets a sum of the form's largest products wrong."""
    x, weights = np.full((64, 64), 255, np.uint8), np.full((64, 64), FORMS[form].largest_weight)
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("MatMulInteger", ["x", "w"], ["y"])],
        "probe",
        [onnx.helper.make_tensor_value_info("x", onnx.TensorProto.UINT8, x.shape)],
        [onnx.helper.make_tensor_value_info("y", onnx.TensorProto.INT32, x.shape)],
        [onnx.numpy_helper.from_array(weights, "w")],
    )
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8)
    (found,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    return not np.array_equal(found, x.astype(np.int32) @ weights)


def exact_forms():
    """Where u8 × s8 is exact, the other forms only add instructions to it or take bits from it."""
    return [form for form in ("u8s7", "u8u8") if not saturates(form)] if saturates("u8s8") else ["u8s8"]


def _feed(args):
    return {f"x{index}": x.numpy() for index, x in enumerate(args)}


class _Batches(quantization.CalibrationDataReader):
    def __init__(self, batches):
        self._feeds = map(_feed, batches)

    def get_next(self):
        return next(self._feeds, None)


def export(model, args, path):
    """Writes the float model, prepared for quantising, with a free batch size."""
    names, draft = list(_feed(args)), path.with_suffix(".draft")
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        free = {name: {0: "batch"} for name in names}
        torch.onnx.export(model, args, str(draft), input_names=names, dynamic_axes=free, opset_version=17, dynamo=False)
    quant_pre_process(str(draft), str(draft), skip_symbolic_shape=True)
    draft.replace(path)


def quantise(source, batches, form, path):
    draft = path.with_suffix(".draft")
    logging.disable(logging.WARNING)
    try:
        quantization.quantize_static(
            source,
            draft,
            _Batches(batches),
            op_types_to_quantize=list(FORMS[form].op_types),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=FORMS[form].weights,
            reduce_range=FORMS[form].reduce_range,
        )
    finally:
        logging.disable(logging.NOTSET)
    draft.replace(path)


class Peer:
    """Takes tensors and gives the first output, on as many threads as torch has."""

    def __init__(self, form, path):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow whatever runs next
        self.form, self._session = form, onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def __call__(self, *args):
        return torch.from_numpy(self._session.run(None, _feed(args))[0])


class OpenVino:
    """As `Peer`. What the file leaves in float runs in f32, and shapes are fixed, which is OpenVINO's quickest."""

    def __init__(self, path, args):
        import openvino

        core, threads = openvino.Core(), torch.get_num_threads()
        model = core.read_model(path)
        model.reshape({name: list(x.shape) for name, x in _feed(args).items()})
        options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
        options["ENABLE_CPU_PINNING"] = False  # or it would tie the calling thread, which the rivals use too, to a core
        self._request = core.compile_model(model, "CPU", options).create_infer_request()

    def __call__(self, *args):
        return torch.from_numpy(self._request.infer(_feed(args), share_inputs=True)[0])


def peers(model, batches, folder, forms=None):
    """A `Peer` for each form, by default the `exact_forms`.

    `batches` holds tuples of arguments to calibrate on. `folder` is this model's own, and its files are used again.
    """
    folder, found = Path(folder), {}
    folder.mkdir(parents=True, exist_ok=True)
    for form in forms or exact_forms():
        source, path = folder / "float.onnx", folder / f"{form}.onnx"
        if not path.exists():
            if not source.exists():
                export(model, batches[0], source)
            quantise(source, batches, form, path)
        found[form] = Peer(form, path)
    return found


def fastest(model, batches, folder, args):
    """The `Peer` that is quickest on `args`, among those that do not saturate."""
    candidates = peers(model, batches, folder)
    seconds = interleaved({form: functools.partial(peer, *args) for form, peer in candidates.items()}, budget=2)
    return candidates[min(seconds, key=seconds.get)]
