"""Attention, norms and whole transformers in integers, against eager and the reference."""

import math

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import torch_tpu
from tests.harness import Model, assert_near, calibrated, check, kinds, randomised, tpu

PRECISIONS = ["f32", "bf16", "f16", "int16", "int8"]


def has_no_float(program):
    """Outputs may still be rearranged after they are dequantised."""
    computing = [op for op in program.ops if op.kind not in ("reshape", "strided", "concat")]
    return not any(x.dtype.is_float for op in computing for x in op.inputs)


def padding(lengths, size):
    """True where a token is real."""
    return torch.arange(size) < torch.tensor(lengths)[:, None]


def by_hand(q, k, v, keep):
    scores = q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])
    return scores.masked_fill(~keep, -math.inf).softmax(-1) @ v


def additive(q, k, v, keep):
    mask = (1.0 - keep.float()) * torch.finfo(torch.float32).min
    return (torch.einsum("bhqd,bhkd->bhqk", q, k) * 0.25 + mask).softmax(-1) @ v


ATTENTION = {
    "sdpa": lambda q, k, v, keep: F.scaled_dot_product_attention(q, k, v, keep),
    "causal": lambda q, k, v, keep: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    "grouped": lambda q, k, v, keep: F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], keep, enable_gqa=True),
    "by hand": by_hand,
    "additive": additive,
}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("form", ATTENTION)
def test_attention(form, precision):
    q, k, v = torch.randn(3, 2, 4, 11, 16) + torch.tensor([0.3, -0.2, 1.0]).view(3, 1, 1, 1, 1)
    keep = padding([11, 6], 11)[:, None, None]
    program = check(Model(lambda m, *args: ATTENTION[form](*args)), q, k, v, keep, precision=precision)
    assert has_no_float(program) == precision.startswith("int")


def test_a_masked_token_has_no_effect_at_all():
    q, k, v = torch.randn(3, 1, 2, 9, 8)
    keep = padding([5], 9)[:, None, None]
    compiled = calibrated(Model(lambda m, *args: additive(*args)), q, k, v, keep)
    other_k, other_v = (torch.where(keep.mT, x, -x) for x in (k, v))
    assert torch.equal(compiled(q, k, v, keep), compiled(q, other_k, other_v, keep))


def test_scores_larger_than_local_memory():
    q, k, v = torch.randn(3, 1, 1, 384, 16)
    small = torch_tpu.Target.preset("tiny").with_local_memory("32 KiB")
    program = check(Model(lambda m, *args: F.scaled_dot_product_attention(*args)), q, k, v, target=small, tolerance=0.1)
    assert program.stats.ddr_bytes < 384 * 384 * 2  # the scores never reach DDR


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention(batch_first, need_weights):
    def forward(m, x, memory, ignored):
        results = m.attention(x, memory, memory, key_padding_mask=ignored, need_weights=need_weights)
        return results[: 1 + need_weights]

    model = Model(forward, attention=nn.MultiheadAttention(32, 4, batch_first=batch_first))
    x, memory = (torch.randn((3, n, 32) if batch_first else (n, 3, 32)) for n in (5, 7))
    assert has_no_float(check(model, x, memory, ~padding([7, 3, 5], 7)))


@pytest.mark.parametrize("norm_first", [False, True])
def test_torch_s_own_transformer(norm_first):
    def forward(m, source, target, ignored):
        causal = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
        return m.net(source, target, tgt_mask=causal, tgt_is_causal=True, memory_key_padding_mask=ignored)

    net = nn.Transformer(32, 4, 1, 1, 64, activation="gelu", batch_first=True, norm_first=norm_first)
    inputs = torch.randn(2, 7, 32), torch.randn(2, 5, 32), ~padding([7, 4], 7)
    assert has_no_float(check(Model(forward, net=net), *inputs))


NORMS = {
    "layer": lambda: nn.LayerNorm(24),
    "layer, two axes": lambda: nn.LayerNorm((8, 24)),
    "rms": lambda: nn.RMSNorm(24),
    "group": lambda: nn.GroupNorm(4, 8),
    "rms by hand": lambda: Model(lambda m, x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)),
}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", NORMS)
def test_norms_hold_for_rows_of_very_different_sizes(name, precision):
    x = (torch.randn(3, 8, 24) + 0.5) * torch.tensor([1.0, 4.0, 12.0]).view(3, 1, 1)
    program = check(randomised(NORMS[name]()), x, precision=precision, tolerance=2e-3 if precision == "int16" else None)
    assert kinds(program).count("norm") == 1


@pytest.mark.parametrize("function", [F.gelu, F.silu])
def test_a_sixteen_bit_table_interpolates(function):
    x = torch.linspace(-8, 8, 4001)
    check(Model(lambda m, x: function(x)), x, precision="int16", tolerance=2e-4)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embeddings(interleaved):
    def forward(m, x):
        angles = torch.arange(x.shape[-2])[:, None] * 100.0 ** (-torch.arange(8) / 8)
        if interleaved:
            even, odd = x[..., ::2], x[..., 1::2]
            pairs = even * angles.cos() - odd * angles.sin(), even * angles.sin() + odd * angles.cos()
            return torch.stack(pairs, -1).flatten(-2)
        angles = angles.repeat(1, 2)
        return x * angles.cos() + torch.cat([-x[..., 8:], x[..., :8]], -1) * angles.sin()

    assert has_no_float(check(Model(forward), torch.randn(2, 3, 10, 16)))


def test_rotary_angles_hold_at_positions_far_beyond_calibration():
    def forward(m, x, positions):
        angles = positions[..., None].float() * 100.0 ** (-torch.arange(8) / 8)
        return x * angles.cos() + x.flip(-1) * angles.sin()

    model, x = Model(forward), torch.randn(64, 10, 8).clamp(-2, 2)
    compiled = calibrated(model, x, torch.arange(10), fallback="error")
    assert_near(compiled(x, torch.arange(5000, 5010)), model(x, torch.arange(5000, 5010)), 0.02)


SIZES = {
    "vocab_size": 60,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.1,
}
TOKENS = {"bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}
CONFIGS = {
    "bert": lambda: transformers.BertConfig(intermediate_size=64, **SIZES),
    "gpt2": lambda: transformers.GPT2Config(**SIZES, **TOKENS),
    "llama": lambda: transformers.LlamaConfig(intermediate_size=64, num_key_value_heads=2, **SIZES, **TOKENS),
}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", CONFIGS)
def test_stock_text_models_on_padded_batches(name, attention):
    model = transformers.AutoModel.from_config(CONFIGS[name](), attn_implementation=attention).eval()
    batch = lambda *lengths: {  # noqa: E731
        "input_ids": torch.randint(60, (len(lengths), max(lengths))),
        "attention_mask": padding(lengths, max(lengths)).long(),
    }
    compiled = tpu(model, fallback="error")
    with torch.no_grad():
        with torch_tpu.calibrate(compiled):
            compiled(**batch(*[12, 9, 5, 12] * 8))
        later = batch(10, 4)
        assert_near(compiled(**later).last_hidden_state, model(**later).last_hidden_state, 0.06)
    assert all(map(has_no_float, torch_tpu.explain(compiled, **later).programs))
    assert torch_tpu.compare(compiled, **later).bit_exact


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_generate_runs_on_a_forward_calibrated_without_it(name):
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name]()).eval()
    prompt, eager = torch.randint(1, 60, (1, 5)), model.forward
    model.forward = tpu(eager, fallback="error")
    with torch.no_grad():
        with torch_tpu.calibrate(model.forward):
            model(torch.randint(1, 60, (32, 12)))
        made = model.generate(prompt, max_new_tokens=4, output_logits=True, return_dict_in_generate=True)
        assert_near(torch.stack(made.logits, 1), eager(made.sequences).logits[:, 4:-1], 0.06)
