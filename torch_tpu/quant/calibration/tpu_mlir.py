"""TPU-MLIR's calibration table: `#` comments, then a `name threshold min max` line for each tensor."""

import re
from collections import defaultdict
from collections.abc import Iterable
from urllib.parse import quote, unquote

from torch_tpu.ir.errors import TpuError
from torch_tpu.quant.calibration.contents import MAX_TENSORS, Contents, Entry
from torch_tpu.quant.calibration.observer import Observation
from torch_tpu.quant.calibration.ranges import Range
from torch_tpu.quant.calibration.table_file import LARGEST

_UNSAFE = re.compile(r"^[#{]|[^!-~]|%")  # would end a name, start a comment, or pass for JSON
_OTHER_SECTIONS, _OWN_SECTION = ("#weight_scale", "#int4_th", "#int4_op", "#asym_op"), "#int8_th"
_ONNX_TENSOR = re.compile(r"(.+)_output_0(_[A-Za-z]+)?")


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
        raise ValueError(f"{line[:60]!r} is not a name and three numbers") from None
    if not (0 <= threshold <= LARGEST and -LARGEST <= least <= most <= LARGEST):
        raise ValueError(f"the range of {name!r:.200} is upside down or not finite")
    chosen = Range(min(max(least, -threshold), 0.0), max(min(most, threshold), 0.0), threshold)
    return unquote(name, errors="surrogatepass"), Entry(chosen, Observation(least, most))


def matching_keys(names: Iterable[str], keys: Iterable[str]) -> dict[str, str]:
    """For the names that can be placed, the key that each stands for.

    A name is a key, or the path of a module with one tensor. An ONNX node's name counts as its path, and stands in the
    name of its output, as in `/relu/Relu_output_0_Relu`.
    """
    known = defaultdict(list)
    for key in keys:
        known[key].append(key)
        if "<input" not in key:
            known[key.rpartition(":")[0]].append(key)
    found = {}
    for name in names:
        node = _ONNX_TENSOR.fullmatch(name)
        candidates = known.get(name) or (known.get(node[1], []) if node else [])
        if len(candidates) == 1:
            found[name] = candidates[0]
    return found
