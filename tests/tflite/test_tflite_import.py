"""Imported files against TFLite-Micro, and uint8 ones against LiteRT's reference kernels."""

import io
import pickle

import numpy as np
import pytest
import torch

import torch_tpu
from tests.harness import assert_device_equals_reference, calibrated, tpu, without_dynamo
from tests.tflite import files, runtimes
from tests.tflite.files import File, classifier, imported, real
from torch_tpu import TpuError
from torch_tpu.importers.tflite import reading

CASES = [(case, dtype) for case, (_, dtypes) in files.CASES.items() for dtype in dtypes]


def assert_gives_the_runtimes_result(run, file):
    stored, y = file.samples(), file.outputs[0]
    (expected,) = (runtimes.in_litert if file.dtype == "uint8" else runtimes.in_micro)(file.packed(), stored)
    found = run(*real(stored, file)).numpy()
    if y.dtype == "float32":
        np.testing.assert_allclose(found, expected, atol=1e-4)
    else:
        np.testing.assert_array_equal(np.rint(found / y.scale) + y.zero_point, expected)


@pytest.mark.parametrize(("case", "dtype"), CASES)
def test_each_operator_eagerly_and_on_the_device(case, dtype):
    for seed in range(4):
        file = files.made(case, dtype, seed)
        assert_gives_the_runtimes_result(model := imported(file), file)
    options = {"precision": "f32"} if dtype == "float32" else {"target": "mcu"}
    assert_gives_the_runtimes_result(without_dynamo(model, fallback="error", **options), file)


@pytest.mark.parametrize(("case", "dtype"), [pair for pair in CASES if pair[1] != "float32"])
def test_each_operator_rounds_its_ratios_as_the_runtime_does(case, dtype):
    for seed in range(60):
        file = files.made(case, dtype, seed, ties=True)
        assert_gives_the_runtimes_result(imported(file), file)


@pytest.mark.parametrize(
    "options", [{"target": "large", "precision": "int16"}, {"target": "cortex-m4"}, {"target": "ethos-u55"}]
)
def test_an_int8_file_needs_no_calibration_on_any_target(options, tmp_path):
    file = classifier()
    compiled = tpu(imported(file), fallback="error", **options)
    assert_gives_the_runtimes_result(compiled, file)
    (x,) = real(stored := file.samples(), file)
    program = torch_tpu.export(compiled, x, integer_outputs=True)
    assert [op.kind for op in program.ops if op.kind != "reshape"] == [
        "conv",
        *["weighted_sum"] * 2,
        "conv",
        "tflite_softmax",
    ]
    assert_device_equals_reference(program, x)
    program.save(tmp_path / "saved.tpu")
    (expected,) = runtimes.in_micro(file.packed(), stored)
    np.testing.assert_array_equal(torch_tpu.load(tmp_path / "saved.tpu")(x).int() - 128, expected)


def test_an_add_that_one_rounding_cannot_give_keeps_its_stages():
    def add(seed):
        file = File(seed=seed)
        file.op("ADD", [file.input(1, 256, 256), file.input(1, 256, 256)], file.tensor((1, 256, 256)), "Add")
        file.samples = lambda: [x.astype(np.int8) for x in np.mgrid[:1, -128:128, -128:128][1:]]
        return file

    kinds = set()
    for file in map(add, (0, 14, 105)):
        compiled = without_dynamo(imported(file))
        assert_gives_the_runtimes_result(compiled, file)
        kinds |= {op.kind for op in torch_tpu.export(compiled, *real(file.samples(), file)).ops}
    assert kinds == {"weighted_sum", "staged_sum"}


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_a_batch_gives_what_its_samples_do(dtype):
    model = pickle.loads(pickle.dumps(imported(classifier(dtype))))
    x = torch.randn(3, *model.input_shapes[0][1:])
    torch.testing.assert_close(model(x), torch.cat([model(row) for row in x.split(1)]))
    assert (calibrated(model, x, fallback="error")(x) - model(x)).abs().max() <= (0 if dtype == "int8" else 0.2)


def test_a_file_that_mixes_its_first_axis_takes_no_batch():
    file = File("float32")
    file.op("MEAN", [file.input(1, 4, 3), file.ints([0, 1])], file.tensor((1, 1, 3)), "Reducer", keepDims=True)
    with pytest.raises(TpuError, match=r"declares \[1, 4, 3\]"):
        imported(file)(torch.zeros(2, 4, 3))
    with pytest.raises(TpuError, match="real values"):
        imported(file)(torch.zeros(1, 4, 3, dtype=torch.int8))


def test_float_ports_half_weights_and_a_computed_reshape():
    file = File("float32")
    x, half = file.input(1, 2, 3), file.tensor((4, 6), "float16", data=file.values((4, 6), "float16"))
    sizes = file.op("SHAPE", [x], file.tensor([3], "int32"))
    y = file.op("RESHAPE", [x, sizes], file.tensor((1, 6)))
    y = file.op(
        "FULLY_CONNECTED",
        [y, file.op("DEQUANTIZE", [half], file.tensor((4, 6))), None],
        file.tensor((1, 4)),
        "FullyConnected",
    )
    file.op("DEQUANTIZE", [q := file.op("QUANTIZE", [y], file.tensor((1, 4), "int8", 0.1, 0))], file.tensor((1, 4)))
    weight = torch.from_numpy(file.model.buffers[1].data.view(np.float16).reshape(4, 6).astype("f4"))
    given = torch.randn(1, 2, 3)
    torch.testing.assert_close(imported(file)(given), (given.flatten(1) @ weight.T / q.scale).round() * q.scale)


def test_unsupported_operators_are_listed_together():
    file = File()
    x = file.input(1, 8)
    for kind in ("CUMSUM", "SQRT", "CUMSUM", "CUSTOM"):
        x = file.op(kind, [x], file.tensor(x.shape))
    file.model.operatorCodes[-1].customCode = "ethos-u"
    with pytest.raises(TpuError, match="CUMSUM: t1, t3\n  SQRT on int8: t2\n  custom ethos-u: t4"):
        imported(file)


def test_files_that_are_missing_foreign_or_too_large(tmp_path, monkeypatch):
    with pytest.raises(TpuError, match="No such file"):
        torch_tpu.from_tflite(tmp_path / "none.tflite")
    with pytest.raises(TpuError, match="not a TFLite model"):
        torch_tpu.from_tflite(io.BytesIO(b"version https://git-lfs"))
    with open(tmp_path / "huge.tflite", "wb") as huge:
        huge.truncate(reading.MAX_FILE_BYTES + 1)
    with pytest.raises(TpuError, match="over the limit"):
        torch_tpu.from_tflite(tmp_path / "huge.tflite")
    file = File()
    file.op("RELU", [file.input(2**15, 2**15)], file.tensor((2**15, 2**15)))
    with pytest.raises(TpuError, match="elements in a tensor"):
        imported(file)
    monkeypatch.setattr(reading, "MAX_OPERATORS", 3)
    with pytest.raises(TpuError, match="3 operators"):
        imported(classifier())


def test_a_damaged_file_is_refused_or_runs():
    assert 50 < sum(files.survives_damage(seed) for seed in range(400)) < 350
