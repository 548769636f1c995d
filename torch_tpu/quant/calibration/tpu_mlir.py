"""TPU-MLIR's calibration table: `#` comments, then a `name threshold min max` line for each tensor."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from urllib.parse import quote, unquote

from torch_tpu.ir.errors import TpuError
from torch_tpu.quant.calibration.contents import MAX_TENSORS, Contents, Entry
from torch_tpu.quant.calibration.observer import Observation
from torch_tpu.quant.calibration.ranges import Range
from torch_tpu.quant.calibration.table_file import LARGEST

_UNSAFE = re.compile(r"^[#{]|[^!-~]|%")  # would end a name, start a comment, or pass for JSON
_OTHER_SECTIONS, _OWN_SECTION = ("#weight_scale", "#int4_th", "#int4_op", "#asym_op"), "#int8_th"
_TENSOR_AND_OP = re.compile(r"(.+)_([A-Z][A-Za-z0-9]*)")


def render(contents: Contents) -> str:
    lines = [f"# torch_tpu calibration table, method {contents.method}", "# op_name    threshold    min    max"]
    for key, (chosen, seen) in sorted(contents.entries.items()):
        name = _UNSAFE.sub(lambda found: quote(found[0], safe="", errors="surrogatepass"), key)
        lines.append(f"{name} {chosen.threshold:.9g} {seen.minimum:.9g} {seen.maximum:.9g}")
    return "\n".join(lines) + "\n"


def parse(text: str, path: str) -> Contents:
    """The asymmetric range is [min, max], cut to the threshold."""
    entries, skipping = dict[str, Entry](), False
    for number, match in enumerate(re.finditer(r".*\n?", text), 1):
        line = match[0].strip()
        skipping = line.startswith(_OTHER_SECTIONS) or (skipping and line != _OWN_SECTION)
        if not line or line.startswith("#") or skipping:
            continue
        try:
            name, entry = _entry(line)
            if name in entries:
                raise ValueError(f"{name!r:.200} stands twice")
            if len(entries) == MAX_TENSORS:
                raise ValueError(f"it has more than {MAX_TENSORS:,} tensors")
        except ValueError as error:
            raise TpuError(
                f"{path}, line {number}: not a calibration table, since {error}. "
                "Pass a file that CalibrationTable.save wrote, or one with `name threshold min max` lines."
            ) from None
        entries[name] = entry
    if not entries:
        raise TpuError(f"{path} is not a calibration table: it has no tensor. Restore the file, or calibrate again.")
    return Contents(entries, "auto")


def _entry(line: str) -> tuple[str, Entry]:
    name, *numbers = line.split(None, 4)
    try:
        threshold, least, most = map(float, numbers)
    except ValueError:
        lack = "a name and three numbers" if "".join(line.split()).isprintable() else "UTF-8 text"
        raise ValueError(f"{line[:60]!r} is not {lack}") from None
    if not (0 <= threshold <= LARGEST and -LARGEST <= least <= most <= LARGEST):
        raise ValueError(f"the range of {name!r:.200} is upside down or not finite")
    chosen = Range(min(max(least, -threshold), 0.0), max(min(most, threshold), 0.0), threshold)
    return unquote(name, errors="surrogatepass"), Entry(chosen, Observation(least, most))


def matching_keys(names: Iterable[str], keys: Iterable[str], origins: Mapping[str, str]) -> dict[str, str]:
    """For the names that can be placed, the key that each stands for.

    A name is a key, the path of a module with one tensor, or a tensor of an ONNX file. `origins` has those tensors'
    keys. TPU-MLIR calls an input by its name, and any other tensor `<tensor>_<op>`.
    """
    known = defaultdict(list)
    for key in keys:
        known[key].append(key)
        if "<input" not in key:
            known[key.rpartition(":")[0]].append(key)
    sole = {name: candidates[0] for name, candidates in known.items() if len(candidates) == 1}
    found = {}
    for name in names:
        match = None if "<input" in origins.get(name, "") else _TENSOR_AND_OP.fullmatch(name)
        tensor, op = match.groups() if match else (name, "")
        in_file = (origins.get(tensor) or origins.get(name)) if origins else _by_node_name(tensor, op, sole)
        if placed := sole.get(in_file or name):
            found[name] = placed
    return found


def _by_node_name(tensor: str, op: str, keys: Mapping[str, str]) -> str | None:
    """For a table that records no origins. torch's exporter names a tensor after its node, as the importer a layer.

    A linear layer or a norm that was spelt in several nodes ends after the one that names it, so it cannot be placed.
    """
    key = keys.get(tensor.removesuffix("_output_0")) if tensor.endswith("_output_0") else None
    is_spelt = op in ("", "MatMul", "Div", "Mul", "InstanceNormalization")
    return None if key is None or (is_spelt and re.search("linear|norm", key.rpartition(":")[2])) else key
