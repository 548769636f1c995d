"""Models with position ids, sorting, sampling and norms over time each export as one integer program."""

import pytest
import torch
import transformers as hf

from tests.harness import Model, randomised, tpu
from tests.integers import decibels, in_integers

SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}


def tokens():
    """Two sentences, of which one is padded with the id 1."""
    mask = (torch.arange(12) < torch.tensor([[12], [7]])).long()
    return torch.where(mask > 0, torch.randint(2, 99, (2, 12)), 1), mask


def roberta():
    return hf.RobertaModel(hf.RobertaConfig(vocab_size=99, max_position_embeddings=20, **SMALL)), tokens


def t5():
    return hf.T5EncoderModel(
        hf.T5Config(vocab_size=99, d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2)
    ), tokens


def wav2vec2():
    front = {"conv_dim": (16, 16), "conv_stride": (5, 4), "conv_kernel": (10, 4)}
    config = hf.Wav2Vec2Config(num_conv_pos_embeddings=8, num_conv_pos_embedding_groups=2, **front, **SMALL)
    return hf.Wav2Vec2Model(config), lambda: (
        torch.randn(2, 400),
        (torch.arange(400) < torch.tensor([[400], [270]])).long(),
    )


@pytest.mark.parametrize("make", [roberta, t5, wav2vec2])
def test_an_encoder(make, tmp_path):
    encoder, draw = make()
    model = Model(lambda m, x, mask: m.encoder(x, attention_mask=mask).last_hidden_state, encoder=encoder)
    (actual,), (expected,), program = in_integers(model, draw, compiler=tpu)
    assert decibels(actual, expected) > 25
    program.to_c(tmp_path / "c")


def small_rt_detr():
    backbone = hf.RTDetrResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16, 16], depths=[1, 1, 1], layer_type="basic", out_indices=[2, 3]
    )
    widths = dict.fromkeys(("encoder_hidden_dim", "d_model", "encoder_ffn_dim", "decoder_ffn_dim"), 16)
    levels = dict.fromkeys(("encoder_in_channels", "decoder_in_channels"), (16, 16))
    config = hf.RTDetrConfig(
        backbone_config=backbone,
        **widths,
        **{name: list(sizes) for name, sizes in levels.items()},
        **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads", "num_feature_levels"), 2),
        feat_strides=[8, 16],
        encode_proj_layers=[1],
        decoder_layers=1,
        num_queries=20,
        num_labels=5,
        initializer_range=0.2,
    )
    return randomised(hf.RTDetrForObjectDetection(config))


def test_rt_detr(tmp_path):
    def detect(m, x):
        found = m.detector(x)
        return found.logits[0], found.pred_boxes[0]

    model = Model(detect, detector=small_rt_detr())
    actual, expected, program = in_integers(model, lambda: (torch.randn(1, 3, 32, 32),))
    # Queries with near scores may change places, so each of eager's is matched with the one that has its box.
    partners = torch.cdist(expected[1], actual[1]).argmin(1)
    assert min(decibels(got[partners], want) for got, want in zip(actual, expected, strict=True)) > 20
    program.to_c(tmp_path / "c")
