"""How many of timm's architectures export whole, as one integer program, and what stops the rest.

    python -m benchmarks.timm_families [--models NAME ...]

There is one small model from each family, with random weights, on the smallest picture that it takes. Each is compiled,
calibrated on noise, exported and run. The cosine, about the mean, is against eager on other noise: it shows a model
that was lowered wrongly, and says little of accuracy, since a random network may amplify any rounding.
"""

import argparse
import time
import warnings

import timm
import torch

import torch_tpu

MODELS = """
    beit_base_patch16_224 gernet_s botnet26t_256 cait_xxs24_224 coat_lite_tiny convit_tiny convmixer_1024_20_ks9_p14
    convnext_atto crossvit_tiny_240 cs3darknet_focus_s davit_tiny deit_tiny_distilled_patch16_224 densenet121 dla46_c
    dpn48b edgenext_xx_small efficientformer_l1 efficientformerv2_s0 tf_efficientnet_b0 efficientvit_b0
    efficientvit_m0 eva02_tiny_patch14_224 fasternet_t0 fastvit_t8 focalnet_tiny_srf gcvit_xxtiny ghostnetv2_100
    halonet26t hardcorenas_a hgnetv2_b0 hiera_tiny_224 hrnet_w18_small inception_next_atto inception_v3
    lambda_resnet26t levit_128s mambaout_femto maxvit_pico_rw_256 poolformer_s12 gmlp_ti16_224 mobilenetv3_small_050
    mobilevitv2_050 mvitv2_tiny nest_tiny nextvit_small nf_regnet_b0 pit_ti_224 pvt_v2_b0 rdnet_tiny regnety_002
    repghostnet_050 repvit_m0_9 res2net50_48w_2s resnest14d resnet10t resnetv2_18 rexnet_100 selecsls42
    legacy_seresnet18 sequencer2d_s shvit_s1 skresnet18 starnet_s050 swiftformer_xs swin_tiny_patch4_window7_224
    swinv2_tiny_window8_256 tiny_vit_5m_224 tnt_s_patch16_224 tresnet_m twins_svt_small visformer_tiny
    vit_tiny_patch16_224 volo_d1_224 ese_vovnet19b_slim_dw xception41 xcit_nano_12_p16_224
""".split()  # noqa: SIM905
SIZES = (64, 128)  # tried before the model's own


def build(name: str) -> tuple[torch.nn.Module, int]:
    """The model and its picture's size. Its BatchNorms have the statistics of noise, and none of its gains is zero."""
    config = timm.models.get_pretrained_cfg(name)
    fixed = config is not None and config.fixed_input_size
    for size in (*SIZES, config.input_size[-1] if config else 224):
        try:
            model = timm.create_model(name, num_classes=100, **({"img_size": size} if fixed and size in SIZES else {}))
            for weight in model.parameters():
                if not weight.any():
                    weight.normal_(0, 0.1)
            for layer in model.modules():
                if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
                    layer.momentum = 1.0
            model.train()(torch.randn(4, 3, size, size))
            return model.eval(), size
        except (AssertionError, RuntimeError, TypeError, ValueError, IndexError, ZeroDivisionError):
            continue
    raise SystemExit(f"timm cannot run {name}.")


def measure(model: torch.nn.Module, size: int) -> tuple[bool, str]:
    """Whether it exports whole; and its ops and cosine, or else what stopped it."""
    compiled, x = torch.compile(model, backend="tpu"), torch.randn(1, 3, size, size)
    try:
        with torch_tpu.calibrate(compiled):
            for _ in range(4):
                compiled(torch.randn_like(x))
        program = torch_tpu.export(compiled, x)
    except torch_tpu.TpuError as error:
        return False, " ".join(str(error).split())[:200]
    if floats := [op.name for op in program.ops if not op.copies and op.inputs[0].dtype.is_float]:
        return False, f"{floats[0]} is computed in float"
    actual, expected = (y.flatten() - y.mean() for y in (program(x), model(x)))
    return True, f"{len(program.ops)} ops, cosine {torch.cosine_similarity(actual, expected, 0):.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=MODELS, metavar="NAME")
    names, whole = parser.parse_args().models, 0
    warnings.simplefilter("ignore")
    print("| Model | Picture | Whole | Result | CPU seconds |\n|---|---|---|---|---|")
    for name in names:
        torch.manual_seed(0)
        with torch.no_grad():
            model, size = build(name)
            start = time.process_time()
            exported, result = measure(model, size)
        whole += exported
        row = name, size, "yes" if exported else "NO", result, f"{time.process_time() - start:.0f}"
        print(f"| {' | '.join(map(str, row))} |", flush=True)
        torch.compiler.reset()
    print(f"\n{whole} of {len(names)} export whole ({whole / len(names):.0%}).")


if __name__ == "__main__":
    main()
