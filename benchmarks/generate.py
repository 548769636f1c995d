"""Hugging Face's `generate` with a static cache, beside eager in the same run.

    python -m benchmarks.generate text [--threads N]
    python -m benchmarks.generate speech WAVS [--threads N]

`text` is SmolLM2-135M-Instruct. `speech` is whisper-tiny, and WAVS is a folder of 16 kHz mono 16-bit recordings, of
which every other one calibrates. Both models are downloaded.
"""

import argparse
import resource
import time
import timeit
import wave
from pathlib import Path

import numpy as np
import torch
import transformers

import torch_tpu
from benchmarks.timing import cpu_name, interleaved

CHAT, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"
TOKENS = 64
QUESTION = "Explain in a few sentences why the sky is blue."
CALIBRATION_QUESTIONS = (
    "Write a short story about a lighthouse keeper.",
    "How do I reverse a list in Python?",
    "Give me three tips for cooking rice.",
    "What caused the fall of the Roman Empire?",
)


def peak_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def read_bandwidth(nbytes):
    """Bytes a second at which torch's threads read an array of this size."""
    x = torch.ones(nbytes // 4)
    return nbytes / interleaved({"sum": x.sum}, budget=0.5)["sum"]


def best_of_two(functions):
    """The least seconds of each function in a dict. They take turns."""
    rounds = [
        {name: timeit.timeit(function, "gc.enable()", number=1) for name, function in functions.items()}
        for _ in range(2)
    ]
    return {name: min(each[name] for each in rounds) for name in functions}


def text():
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT)
    model = transformers.AutoModelForCausalLM.from_pretrained(CHAT, dtype=torch.float32).eval()
    eager, compiled = model.forward, torch.compile(model.forward, backend="tpu", options={"fallback": "error"})

    def prompt(question):
        chat = [{"role": "user", "content": question}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]

    def generate(forward, ids, tokens=TOKENS, **settings):
        model.forward = forward
        return model.generate(ids, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False, **settings)

    def on_device(**settings):
        return generate(compiled, ids, cache_implementation="static", **settings)

    texts = [generate(eager, prompt(question), 40) for question in CALIBRATION_QUESTIONS]
    shortest, ids = min(each.shape[1] for each in texts), prompt(QUESTION)
    with torch_tpu.calibrate(compiled):
        compiled(torch.cat([each[:, :shortest] for each in texts]), use_cache=False)
    start, moments = time.perf_counter(), []
    found = on_device(stopping_criteria=[lambda ids, _: moments.append(time.perf_counter()) or ids[:, 0] < 0])
    print(f"after calibration: first token in {moments[0] - start:.1f} s, second in {moments[1] - start:.1f} s")
    seconds = best_of_two({"ours": on_device, "eager": lambda: generate(eager, ids)})
    print(f"{TOKENS} tokens: {seconds['ours']:.2f} s, and {seconds['eager']:.2f} s in eager: ", end="")
    print(f"{seconds['ours'] / seconds['eager']:.2f} of its time; peak memory {peak_gigabytes():.2f} GB")
    weights = sum(x.numel() for x in model.parameters())  # a byte each, all read for every token
    rate, limit = TOKENS / seconds["ours"], read_bandwidth(weights) / weights
    print(f"{rate:.0f} tokens a second: {rate / limit:.0%} of the {limit:.0f} that memory bandwidth allows")
    best = eager(found[:, :-1]).logits[0, -TOKENS:].argmax(-1)
    print(f"{(best == found[0, -TOKENS:]).sum()} of {TOKENS} tokens are eager's choice after the same text")
    print(repr(tokenizer.decode(found[0, -TOKENS:])))


def _samples(path):
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), np.int16) / np.float32(32768)


def speech(folder):
    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER).eval()
    paths, encoder = sorted(Path(folder).glob("*.wav")), model.get_encoder()
    clips = [processor(_samples(path), sampling_rate=16000, return_tensors="pt").input_features for path in paths]

    def transcribe(clip, **settings):
        return model.generate(clip, language="en", task="transcribe", max_new_tokens=TOKENS, **settings)

    expected = [transcribe(clip, return_dict_in_generate=True).sequences for clip in clips]
    encoder.forward = torch.compile(encoder.forward, backend="tpu", options={"fallback": "error"})
    model.forward = torch.compile(model.forward, backend="tpu", options={"fallback": "error"})
    with torch_tpu.calibrate(encoder.forward), torch_tpu.calibrate(model.forward):
        for clip, ids in zip(clips[::2], expected[::2], strict=True):
            model(encoder_outputs=encoder(clip), decoder_input_ids=ids, use_cache=False)
    same = 0
    for clip, ids in zip(clips[1::2], expected[1::2], strict=True):
        found = transcribe(clip, cache_implementation="static")
        ours, theirs = (processor.decode(each[0], skip_special_tokens=True) for each in (found, ids))
        same += ours == theirs
        print(f"same:{ours}" if ours == theirs else f"ours:{ours}\nfloat:{theirs}")
    print(f"{same} of {len(clips) // 2} transcripts equal float's")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=("text", "speech"))
    parser.add_argument("wavs", nargs="?")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    print(f"{cpu_name()}, {arguments.threads} threads")
    with torch.no_grad():
        text() if arguments.task == "text" else speech(arguments.wavs)


if __name__ == "__main__":
    main()
