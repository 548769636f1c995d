"""Teaches a tiny Llama one sentence, exports it with its key-value cache, and has a C program finish the sentence.

    python examples/generate_in_c.py [FOLDER]

It needs transformers, make and a C compiler.
"""

import subprocess
import sys
from pathlib import Path

import torch
import transformers
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import torch_tpu

SENTENCE, PROMPT = b"a cache keeps what was said before.", b"a ca"
MAIN = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

/* Usage: generate PROMPT LENGTH. A token is one ASCII character. */
int main(int argc, char **argv) {
    static float logits[MODEL_OUTPUT0_COUNT];
    int64_t token = 0;
    if (argc != 3) return 2;
    model_reset();
    for (int64_t position = 0; position < atoi(argv[2]); position++) {
        if (position < (int64_t)strlen(argv[1])) token = argv[1][position];
        putchar((int)token);
        if (model_run(&token, &position, logits) != TPU_OK) return 1;
        for (int candidate = 0; candidate < MODEL_OUTPUT0_COUNT; candidate++)
            if (candidate == 0 || logits[candidate] > logits[token]) token = candidate;
    }
    return 0;
}
"""


def trained_llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128, num_hidden_layers=1, **sizes))
    ids, optimiser = torch.tensor([[*SENTENCE]]), torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(80):
        optimiser.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimiser.step()
    return model.eval()


def step(token, position):
    return {"input_ids": torch.tensor([[token]]), "cache_position": torch.tensor([position])}


def exported(model):
    model.generation_config.cache_implementation = "static"
    module = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=len(SENTENCE)).eval()
    compiled = torch.compile(module, backend="tpu")
    with torch.no_grad(), torch_tpu.calibrate(compiled):
        for position, token in enumerate(SENTENCE):
            compiled(**step(token, position))
    module.static_cache.reset()  # a program's states start as they are at the export
    return torch_tpu.export(compiled, **step(0, 0))


def in_simulator(program):
    tokens = [*PROMPT]
    for position in range(len(SENTENCE) - 1):
        logits = program(**step(tokens[position], position))
        if position + 1 == len(tokens):
            tokens.append(int(logits.argmax()))
    return bytes(tokens)


def in_c(program, folder):
    program.to_c(folder)
    (folder / "generate.c").write_text(MAIN)
    subprocess.run(["make", "-s", "libmodel.a"], cwd=folder, check=True)
    subprocess.run(["cc", "-std=c99", "generate.c", "libmodel.a", "-lm", "-o", "generate"], cwd=folder, check=True)
    return subprocess.check_output(["./generate", PROMPT, str(len(SENTENCE))], cwd=folder)


def main(folder):
    torch.manual_seed(0)
    program = exported(trained_llama())
    print("states:", ", ".join(f"{state.name}{list(state.shape)}" for state in program.states))
    texts = in_simulator(program), in_c(program, Path(folder))
    print("simulator: {}\nC:         {}".format(*(text.decode() for text in texts)))
    return program, *texts


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "tiny_llama")
