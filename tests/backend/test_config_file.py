"""Config files: the options of torch.compile as JSON or TOML."""

import pytest

from torch_tpu.compiler.config_file import read_config, settings_of, write_config
from torch_tpu.ir.errors import TpuError

OPTIONS = {"scheme": "symmetric", "equalise": False, "overrides": {'b"\\\n层\x7f😀.*': "bf16", "a": "int16"}}


@pytest.mark.parametrize("name", ["c.json", "c.TOML"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_reads_the_same_however_it_was_saved(tmp_path, name, encoding):
    write_config(path := tmp_path / name, OPTIONS)
    path.write_bytes(path.read_text(encoding="utf-8").replace("\n", "\r\n\r\n\t").encode(encoding))
    assert read_config(path) == OPTIONS and list(read_config(path)["overrides"]) == list(OPTIONS["overrides"])


def test_paths_start_from_its_folder_and_other_options_win(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/edge").write_text('preset = "tiny"\nname = "mine"')
    write_config(tmp_path / "sub/c.json", {"target": tmp_path / "sub/edge", "scheme": "symmetric"})
    (tmp_path / "sub").rename(tmp_path / "moved")
    policy = settings_of({"config": tmp_path / "moved/c.json", "scheme": "power_of_two"}).policy
    assert (policy.target.name, policy.scheme) == ("mine", "power_of_two")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.json", '{\n"scheme": "symmetric",\n}', "line [23]"),
        ("c.json", '{\n\n"sheme": "symmetric"}', "line 3.*'scheme'"),
        ("c.json", '{"scheme": "symmetric", "scheme": "asymmetric"}', "set twice"),
        ("c.json", "[" * 100_000, "not a valid config"),
        ("c.json", "[]", "not a config"),
        ("c.toml", '\nscheme = "symetric"', "line 2.*'symmetric'"),
        ("c.toml", '\n\n[overrides]\nhead = "int7"', "line 3.*int7"),
        ("c.toml", "\nscheme = symmetric", "line 2"),
        ("c.toml", 'config = "c.toml"', "cannot name another"),
        ("c.toml", "\n", "is empty"),
    ],
    ids=range(10),
)
def test_a_fault_is_explained(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(TpuError, match=message):
        read_config(tmp_path / name)
