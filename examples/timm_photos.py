"""Runs a timm model on a folder of photos, on the device in int8. Needs `pip install timm`.

    python examples/timm_photos.py PHOTOS [--model resnet18.a1_in1k]

The first photos calibrate the model, and the rest score it. Photos named by their ImageNet class index, such as
207.jpg, are scored for top-1 too.
"""

import argparse
import time
from pathlib import Path

import timm
import torch
from PIL import Image, ImageOps

import torch_tpu


def batches(paths, transform):
    for start in range(0, len(paths), 10):
        photos = (ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in paths[start : start + 10])
        yield torch.stack([transform(photo) for photo in photos])


def milliseconds(model, x):
    """The best of several calls."""
    times = []
    for _ in range(10):
        start = time.perf_counter()
        model(x)
        times.append(time.perf_counter() - start)
    return 1000 * min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--model", default="resnet18.a1_in1k")
    args = parser.parse_args()
    paths = sorted(path for path in args.photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if len(paths) < 2:
        parser.error(f"{args.photos} has {len(paths)} JPEG or PNG files. Give a folder with at least two.")
    split = min(100, len(paths) // 2)
    calibration, test = paths[:split], paths[split:]

    model = timm.create_model(args.model, pretrained=True).eval().requires_grad_(False)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    compiled = torch.compile(model, backend="tpu")
    with torch_tpu.calibrate(compiled):
        for x in batches(calibration, transform):
            compiled(x)

    classes = torch.cat([torch.stack([model(x).argmax(1), compiled(x).argmax(1)]) for x in batches(test, transform)], 1)
    print(f"Calibrated on {len(calibration)} photos, scored on {len(test)}")
    print(f"  the device picks eager's class for {(classes[0] == classes[1]).double().mean():.1%}")
    if all(path.stem.isdecimal() for path in test):
        eager, device = (classes == torch.tensor([int(path.stem) for path in test])).double().mean(1)
        print(f"  top-1: eager f32 {eager:.1%}, device int8 {device:.1%}")

    x = next(batches(test[:1], transform))
    print("\nEach layer against eager")
    print(torch_tpu.compare(compiled, x))
    print("\nThe program and its memory plan")
    print(torch_tpu.export(compiled, x))
    eager, device = milliseconds(model, x), milliseconds(compiled, x)
    print(f"\nSpeed on one photo: eager f32 {eager:.1f} ms, device int8 {device:.1f} ms ({eager / device:.1f}×)")


if __name__ == "__main__":
    main()
