"""`eval`'s figures, and the places that labels come from."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

IMAGES = "--mean 0.5 --std 0.25"
NAMES = [f"café {letter}" for letter in "abcdefghij"]


@pytest.fixture
def labels(on_device):
    """Six are the device's first choice, three its third, and three its last."""
    ranked = on_device.argsort(1, descending=True)
    return [int(row[rank]) for row, rank in zip(ranked, [0, 2, 0, 9] * 3, strict=True)]


def test_float_beside_quantised(cli, net, x, on_device, labels):
    np.savez("set.npz", x=x, labels=labels)
    hits = net(x).topk(5).indices.numpy() == np.c_[labels]
    for source in ("--program net.tpu", "--calibration table.json --input-shape 5x3x8x8"):
        facts = cli.json(f"eval nets.py:Net -s set.npz {source}")
        assert facts["quantised"] == {"top1": 50, "top5": 75}
        assert facts["float"] == pytest.approx({"top1": 100 * hits[:, 0].mean(), "top5": 500 * hits.mean()})
        assert facts["agreement"] == pytest.approx(100 * (net(x).argmax(1) == on_device.argmax(1)).double().mean())


def test_gates_set_the_exit_code(cli, net, x):
    np.savez("set.npz", x=x * 50, labels=net(x * 50).argmax(1))
    cli("eval nets.py:Net -s set.npz --precision f32 --max-drop 0 --min-agreement 100")
    for gate in ("--max-drop 1", "--min-agreement 99"):
        assert "FAILED" in cli(f"eval nets.py:Net -s set.npz --program net.tpu {gate}", 1).out
    assert "flatter" in cli.error("eval nets.py:Net -s set.npz")


LAYOUTS = {
    "bare": lambda pairs: "".join(f"{n}\n" for _, n in pairs),
    "names": lambda pairs: "".join(f"{NAMES[n]}\n" for _, n in pairs),
    "windows": lambda pairs: "\ufeff" + "".join(f"images\\{f[:-4]}.PNG\t{n}\r\n\r\n" for f, n in pairs),
    "csv": lambda pairs: '"file","label"\n' + "".join(f'"{f}","{NAMES[n]}"\n' for f, n in reversed(pairs)),
    "spreadsheet": lambda pairs: "sep=;\nImage;Class;\n" + "".join(f"{f};{n}.0;\n" for f, n in pairs) + ";;\n",
    "columns": lambda pairs: (
        ",Label,notes,file_name\n" + "".join(f'{i},{n},"a, b",{f}\n' for i, (f, n) in enumerate(pairs))
    ),
    "words": lambda pairs: "image label\n" + "".join(f"{f} {n}\n" for f, n in pairs),
    "decomposed": lambda pairs: "label\n" + "".join(f"{NAMES[n]}\n" for _, n in pairs).replace("é ", "e\u0301\xa0"),
    "stems": lambda pairs: "# a comment\n" + "".join(f"  {f[:-4]}   {n} \n" for f, n in reversed(pairs)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_label_lists_read_the_same(cli, labels, layout):
    Path("labels.txt").write_bytes(LAYOUTS[layout]([(f"p{i}.png", n) for i, n in enumerate(labels)]).encode())
    Path("classes.txt").write_text("\r\n".join(NAMES), encoding="utf-16")
    facts = cli.json(f"eval net.tpu -s images {IMAGES} --labels labels.txt --classes classes.txt")
    assert facts["quantised"] == {"top1": 50, "top5": 75}


@pytest.mark.parametrize("layout", ["windows", "csv", "spreadsheet", "columns"])
def test_so_do_lists_of_images(cli, labels, layout):
    path = Path("list.TXT" if layout == "windows" else "images/list.csv")
    path.write_bytes(LAYOUTS[layout]([(f"p{i}.png", n) for i, n in enumerate(labels)]).encode())
    Path("classes.txt").write_text("\n".join(["class", *NAMES]), encoding="utf-8")
    assert cli.json(f"eval net.tpu -s {path} {IMAGES} --classes classes.txt")["quantised"] == {"top1": 50, "top5": 75}


@pytest.mark.parametrize("names", [NAMES, list("0123456789")])
def test_folders_name_the_classes(cli, labels, names):
    for name in names:
        Path("sorted", name).mkdir(parents=True)
    for i, n in enumerate(labels):
        shutil.copy(f"images/p{i}.png", f"sorted/{names[n]}")
    assert cli.json(f"eval net.tpu -s sorted {IMAGES}")["quantised"] == {"top1": 50, "top5": 75}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1\n" * 11, "11 labels for 12 samples"),
        ("1\n\n" * 11 + "cat", "line 23: 'cat' is not a class"),
        ("1\n" * 11 + "-1", "line 12"),
        ("1\n" * 11 + "10", "line 12: there is no class 10"),
        ("p0.png 1\np0.png 2", "line 2: 'p0.png' already has"),
        ("p0.png 1\np1.png", "line 2"),
        ("p0.png 1", "p1.png has no label"),
    ],
)
def test_a_bad_label_list_gives_the_line(cli, text, message):
    Path("labels.txt").write_text(text)
    assert message in cli.error("eval net.tpu -s images --labels labels.txt")


def test_torchrun_shares_the_samples_and_gives_the_same_figures(cli, x, labels):
    np.savez("set.npz", x=x, labels=labels)
    line = "eval nets.py:Net -s set.npz --calibrate-on x.npy --input-shape 4x3x8x8"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "-m", "torch_tpu", *line.split(), "--json"]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout) == {**cli.json(line), "ranks": 2}


def test_a_first_class_that_could_be_a_heading_counts(cli):
    Path("classes.txt").write_text("\n".join(["target", "image", *NAMES[2:]]))
    top = cli.json("run net.tpu -s x.npy --limit 1 --top 10 --classes classes.txt")["top"]
    assert {row["class"]: row["name"] for row in top if row["class"] < 2} == {0: "target", 1: "image"}


def named(cli, text, code=0):
    Path("classes.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
    facts = cli.json("run net.tpu -s x.npy --limit 1 --top 10 --classes classes.txt", code)
    return facts["error"] if code else [row["name"] for row in sorted(facts["top"], key=lambda row: row["class"])]


CLASS_LISTS = {
    "id,name": "id,name\n" + "".join(f"{i},{name}\n" for i, name in reversed(list(enumerate(NAMES)))),
    "notes": "Label;Notes;Index\n" + "".join(f'{name};"two\n# lines";{i}\n' for i, name in enumerate(NAMES)),
    "pandas": ",name\n" + "".join(f"{i},{name}\n" for i, name in enumerate(NAMES)),
    "json": json.dumps(NAMES),
    "indented": json.dumps(NAMES, indent=1),
    "config": json.dumps({"model_type": "vit", "id2label": dict(enumerate(NAMES))}),
    "class_to_idx": json.dumps({name: i for i, name in reversed(list(enumerate(NAMES)))}),
    "excel": "\r\n".join(["# ours", "name", "", *NAMES, ""]).encode("cp1252"),
}


@pytest.mark.parametrize("layout", CLASS_LISTS)
def test_class_lists_read_the_same(cli, layout):
    assert named(cli, CLASS_LISTS[layout]) == NAMES


@pytest.mark.parametrize("first", [["name"], ["#", ","], ["!", '"', "'"], ["", " "], ["["]])
def test_classes_that_look_like_layout_count_if_the_model_needs_them(cli, first):
    names = [*first, *NAMES][:10]
    assert named(cli, "\n".join(names) + "\n\n") == names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n".join(NAMES[:9]), "names 9 classes, and the model scores 10"),
        ("\n".join(["background", *NAMES]), "names 11 classes"),
        ("id,name\n" + "".join(f"{i},{name}\n" for i, name in enumerate(NAMES[:9])), "names 9 classes"),
        ("id,name\n" + "".join(f"{i},{name}\n" for i, name in enumerate(NAMES, 1)), "no class 0"),
        (json.dumps(NAMES[:8], indent=1), "names 8 classes"),
        (json.dumps([{"name": name} for name in NAMES]), "no class's name"),
    ],
)
def test_a_class_list_that_does_not_fit_is_refused(cli, text, message):
    assert message in named(cli, text, 2)


@pytest.mark.parametrize("limit", ["", "--limit 8"])
def test_labels_as_numpy_writes_them(cli, x, labels, limit):
    one_hot = np.eye(10)[labels]
    for name, array in {"a": labels, "hot": one_hot, "column": np.c_[labels], "row": [labels]}.items():
        np.save(f"{name}.npy", array)
        np.savetxt(f"{name}.txt", array, header="labels")
        np.savez(f"{name}.npz", x=x, labels=array)
        for source in (f"x.npy --labels {name}.npy", f"x.npy --labels {name}.txt", f"{name}.npz"):
            assert cli.json(f"eval net.tpu -s {source} {limit}")["quantised"] == {"top1": 50, "top5": 75}, source
    np.save("soft.npy", one_hot * 0.9 + 0.01)
    assert "not one-hot" in cli.error(f"eval net.tpu -s x.npy --labels soft.npy {limit}")


def test_labels_that_look_like_layout_and_cells_that_hold_lines(cli, labels):
    names = dict(enumerate(NAMES)) | dict(zip(dict.fromkeys(labels), ["name", "#", ","], strict=False))
    Path("classes.txt").write_text("\n".join(names.values()), encoding="utf-8")
    table = "file,notes,label\n" + "".join(f'p{i}.png,"see\np0.png, 3","{names[n]}"\n' for i, n in enumerate(labels))
    line = f"eval net.tpu -s images {IMAGES} --labels labels.txt --classes classes.txt --limit 8"
    for text in ("".join(f"{names[n]}\n" for n in labels), table):
        Path("labels.txt").write_text(text, encoding="utf-8")
        assert cli.json(line)["quantised"] == {"top1": 50, "top5": 75}
    Path("labels.txt").write_text('file,label\np0.png,1\np1.png,"2\np2.png,3\n')
    assert "line 3: a quote is never closed" in cli.error(line)
