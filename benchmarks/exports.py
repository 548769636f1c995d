"""How well a ResNet's exports agree with the device, and how soon its saved program gives a result.

Run as `python -m benchmarks.exports IMAGE_FOLDER`. `benchmarks/datasets.py` says what the folder holds.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx
import onnxruntime
import timm
import torch

import torch_tpu
from benchmarks.datasets import images, predict, scores

FIRST_RESULT = "import sys, numpy, torch_tpu; torch_tpu.load(sys.argv[1])(numpy.zeros((1, 3, 224, 224), 'f'))"
ONNX_FIRST_RESULT = (
    "import sys, numpy, onnxruntime; s = onnxruntime.InferenceSession(sys.argv[1]);"
    "s.run(None, {s.get_inputs()[0].name: numpy.zeros((1, 3, 224, 224), 'f')})"
)


def seconds(*command):
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--model", default="resnet18.a1_in1k")
    arguments = parser.parse_args()
    compiled = torch.compile(timm.create_model(arguments.model, pretrained=True).eval(), backend="tpu")
    with torch_tpu.calibrate(compiled):
        predict(compiled, images(arguments.folder, "calibration")[0])
    x, labels = images(arguments.folder, "evaluation")
    program = torch_tpu.export(compiled, x[:1])
    with tempfile.TemporaryDirectory() as folder:
        exported, saved = program.to_onnx(Path(folder, "net.onnx")), Path(folder, "net.tpu")
        onnx.checker.check_model(exported, full_check=True)
        session, name = onnxruntime.InferenceSession(exported), program.inputs[0].name
        theirs = predict(lambda one: torch.from_numpy(session.run(None, {name: one.numpy()})[0]), x, batch=1)
        result = scores(theirs, predict(program, x, batch=1), labels)
        print(f"ONNX Runtime against the device on {len(x)} images: {result['agreement']:.2f} % agree, ", end="")
        print(f"centred cosine {result['cosine']:.5f}")

        program.save(saved)
        ours, peer = (
            min(seconds(sys.executable, "-c", code, path) for _ in range(3))
            for code, path in ((FIRST_RESULT, saved), (ONNX_FIRST_RESULT, exported))
        )
        print(f"From a new process to the first result: {ours:.2f} s, {ours / peer:.1f} times ONNX Runtime's")

        print(program.to_c(Path(folder, "c"), x[:1]))
        print(f"C self-test passed, with its build, in {seconds('make', '-C', Path(folder, 'c')):.1f} s")


if __name__ == "__main__":
    main()
