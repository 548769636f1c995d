"""Images and arrays on their way to a model's input."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from torch_tpu.cli.images import Preprocessing
from torch_tpu.cli.inputs import Input
from torch_tpu.cli.options import SampleOptions
from torch_tpu.cli.samples import SampleFiles, Samples
from torch_tpu.ir.errors import TpuError

RGB = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)
GREY = RGB[..., 0]


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def samples(path, shape=(1, 6, 9, 3), dtype="uint8", **options):
    return Samples(SampleFiles(Path(path), Preprocessing.of(SampleOptions(**options))), [Input("x", shape, dtype)])


def loaded(*args, **options):
    return samples(*args, **options).batch().arrays[0][0]


def test_colours_load_as_a_viewer_shows_them():
    alpha = np.where(GREY > 128, 255, 0).astype(np.uint8)
    palette = Image.fromarray(RGB).quantize(64)
    for name, (image, expected) in {
        "grey.PNG": (Image.fromarray(GREY), np.dstack([GREY] * 3)),
        "deep.png": (Image.fromarray(GREY.astype(np.uint16) * 257), np.dstack([GREY] * 3)),
        "clear.png": (Image.fromarray(np.dstack([RGB, alpha])), np.where(alpha[..., None], RGB, 255)),
        "palette.gif": (palette, np.reshape(palette.getpalette(), (-1, 3))[np.asarray(palette)]),
        "print.tiff": (Image.fromarray(RGB).convert("CMYK"), RGB),
    }.items():
        image.save(name)
        np.testing.assert_array_equal(loaded(name), expected, name)
    np.testing.assert_array_equal(loaded("grey.PNG", (1, 1, 6, 9)), GREY[None])


@pytest.mark.parametrize(("orientation", "stored"), [(3, np.rot90(RGB, 2)), (6, np.rot90(RGB)), (2, RGB[:, ::-1])])
def test_exif_rotation_is_applied(orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored).save("turned.png", exif=exif)
    np.testing.assert_array_equal(loaded("turned.png"), RGB)


def test_normalisation_and_channel_order():
    Image.fromarray(RGB).save("a.png")
    expected = ((RGB / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).transpose(2, 0, 1)
    np.testing.assert_allclose(
        loaded("a.png", (1, 3, 6, 9), "float32", mean="imagenet", std="imagenet"), expected, atol=1e-6
    )
    caffe = loaded("a.png", dtype="float32", mean="104,117,123", pixel_max=255, bgr=True)
    np.testing.assert_allclose(caffe, RGB[..., ::-1] - np.array([104, 117, 123]), atol=1e-4)


@pytest.mark.parametrize(
    ("resize", "size", "corner"), [("10", (15, 10), (4, 1)), (None, (12, 8), (2, 0)), ("8x8", (8, 8), (0, 0))]
)
def test_resizing_scales_the_shorter_side_and_crops_the_centre(resize, size, corner):
    Image.fromarray(RGB).save("a.png")
    (left, top), scaled = corner, np.asarray(Image.fromarray(RGB).resize(size, Image.Resampling.BILINEAR))
    np.testing.assert_array_equal(loaded("a.png", (1, 8, 8, 3), resize=resize), scaled[top : top + 8, left : left + 8])


def test_a_folder_is_read_in_natural_order_without_its_litter():
    for name in ("b/10.png", "b/9.PNG", "a/z.png", "b/._9.png", "__MACOSX/a.png", ".cache/a.png"):
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(RGB).save(Path("set", name), "PNG")
    Path("set/notes.txt").write_text("notes")
    assert list(map(str, samples("set").items)) == ["z.png", "9.PNG", "10.png"]


def test_linked_folders_and_avif_are_read_and_whatever_is_skipped_is_noted(capsys):
    for name in ("set/a/1.png", "elsewhere/deep/er/2.avif"):
        Path(name).parent.mkdir(parents=True)
        Image.fromarray(RGB).save(name)
    Path("set/a/linked").symlink_to("../../elsewhere")
    Path("set/a/loop").symlink_to("..")
    Path("set/a/3.heic").touch()
    found = samples("set")
    assert list(map(str, found.items)) == ["1.png", "2.avif"] and found.batch(1).arrays[0].shape == (1, 6, 9, 3)
    notes = capsys.readouterr().err
    assert "loop is skipped" in notes and "3.heic" in notes


def test_arrays_are_cut_into_batches():
    np.save("x.npy", np.arange(10.0).reshape(5, 2))
    batches = list(samples("x.npy", (2, 2), "float32").batches())
    assert [list(batch.indices) for batch in batches] == [[0, 1], [2, 3], [4]]
    assert batches[2].arrays[0].tolist() == [[8, 9], [0, 1]] and batches[2].arrays[0].dtype == np.float32


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("gone", {}, "does not exist"),
        ("empty", {}, "no samples"),
        ("cut.png", {}, "Cannot read the image cut.png"),
        ("text.jpg", {}, "not an image"),
        ("list.txt", {}, "line 3: there is no file 'b.png'"),
        ("prose.txt", {}, "line 1"),
        ("a.png", {"shape": (1, 24)}, "not an image of"),
        ("a.png", {"resize": "2"}, "smaller than the model's"),
        ("a.png", {"resize": "big"}, "not a size"),
        ("a.png", {"mean": "123.7"}, "--pixel-max 255"),
        ("a.png", {"std": "0"}, "above zero"),
        ("a.png", {"mean": "0,5", "pixel_max": 255, "dtype": "float32"}, "3 channels"),
        ("pixels.npy", {"dtype": "float32"}, "holds uint8"),
        ("pixels.npy", {"shape": (1, 3, 6, 9)}, r"\[6, 9, 3\], which does not fit"),
        ("halves.npy", {}, "values that the input"),
        ("objects.npy", {}, "plain numbers"),
    ],
)
def test_bad_samples_are_explained(path, options, message):
    Image.fromarray(RGB).save("a.png")
    Path("empty").mkdir()
    Path("cut.png").write_bytes(Path("a.png").read_bytes()[:70])
    for name, text in {"text.jpg": "text", "list.txt": "a.png\n\nb.png", "prose.txt": "Dear all"}.items():
        Path(name).write_text(text)
    for name, array in {"pixels": RGB, "halves": RGB / 2, "objects": np.array([{}])}.items():
        np.save(name, array)
    with pytest.raises(TpuError, match=message):
        loaded(path, **options)
