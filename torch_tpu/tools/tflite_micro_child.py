"""Runs one file in TFLite-Micro. It is a process of its own, since that runtime aborts on what it does not like.

It reads an .npz of the file, its arena's size, the wanted tensors' indices and the inputs, and writes one of those
tensors. It is run by its path, and so imports nothing of torch_tpu.
"""

import sys

import numpy as np

if __name__ == "__main__":
    from tflite_micro.python.tflite_micro import runtime

    content, arena, indices, *inputs = np.load(sys.argv[1]).values()
    keeping = runtime.InterpreterConfig.kPreserveAllTensors
    interpreter = runtime.Interpreter.from_bytes(content.tobytes(), arena_size=int(arena), intrepreter_config=keeping)
    for position, x in enumerate(inputs):
        interpreter.set_input(x, position)
    interpreter.invoke()
    np.savez(sys.argv[1], *(interpreter.GetTensor(int(index), 0)["tensor_data"] for index in indices))
