"""Stock decoders generate on the device, from one calibration on plain text."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
import transformers

import torch_tpu
from tests.exporters.c_build import needs_gcc
from tests.harness import assert_near, tpu
from torch_tpu import TpuError
from torch_tpu.backend.session import session_of
from torch_tpu.device_sim.states import StateStore

pytestmark = pytest.mark.filterwarnings("error:torch_tpu")
TOKENS = {"vocab_size": 64, "bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=32, n_layer=1, n_head=4, **TOKENS)).eval()


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes, **TOKENS)).eval()


def _compiled(model, **calibration):
    model = copy.deepcopy(model)
    model.forward = tpu(model.forward, fallback="error", fidelity=None)  # the check would leave its own program
    with torch.no_grad(), torch_tpu.calibrate(model.forward):
        model(torch.randint(64, (16, 12)), **calibration)
    return model


def _assert_generates_as_eager(compiled, model, prompt, tokens, **settings):
    """Eager is given the same tokens, so that one near tie does not part the two for good."""
    found = compiled.generate(
        prompt, max_new_tokens=tokens, output_logits=True, return_dict_in_generate=True, **settings
    )
    with torch.no_grad():
        assert_near(torch.stack(found.logits, 1), model(found.sequences[:, :-1]).logits[:, -tokens:], 0.05)


def _programs(model):
    variants = (variant for site in session_of(model).sites.values() for variant in site.variants.values())
    return [stage.program for variant in variants if variant.compiled for stage in variant.compiled.device_stages]


@pytest.mark.parametrize(("make", "use_cache"), [(gpt2, False), (llama, True)])
def test_a_static_cache_takes_one_program_for_all_decode_steps_and_stays_on_the_device(make, use_cache, monkeypatch):
    model, uploads, write = make(), [], StateStore.write
    compiled = _compiled(model, use_cache=use_cache)
    monkeypatch.setattr(StateStore, "write", lambda *args: uploads.append(args[1]) or write(*args))
    for _ in range(2):
        _assert_generates_as_eager(compiled, model, torch.randint(1, 64, (1, 4)), 8, cache_implementation="static")
    assert len(uploads) == 2 * 2  # keys and values, once for each text
    assert len(_programs(compiled)) == 2


def test_a_dynamic_cache_is_right_and_one_warning_names_the_static_one():
    model = llama()
    compiled = _compiled(model, use_cache=False)
    with pytest.warns(UserWarning, match='cache_implementation="static"') as caught:
        _assert_generates_as_eager(compiled, model, torch.randint(1, 64, (1, 4)), 3)
    assert len([warning for warning in caught if "torch_tpu" in str(warning.message)]) == 1


@needs_gcc
def test_the_exportable_module_is_one_integer_program_whose_c_generates_the_same_tokens(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/generate_in_c.py"))
    program, simulated, in_c = example["main"](tmp_path)
    assert simulated == in_c == example["SENTENCE"]
    assert [state.name for state in program.states] == ["key_cache_0", "value_cache_0"]
    assert not any(x.dtype.is_float for op in program.ops for x in op.inputs)
    with pytest.raises(TpuError, match=r"position|index"):
        program(**example["step"](0, len(simulated)))
