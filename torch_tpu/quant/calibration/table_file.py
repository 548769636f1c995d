"""The calibration table's file: JSON, one tensor to a line. Ranges, statistics, refined weights and widenings."""

import base64
import json
import math
import zlib
from typing import Any

import numpy as np

from torch_tpu.ir.errors import TpuError
from torch_tpu.quant.calibration.contents import MAX_TENSORS, Contents, Entry, Widening, strongest
from torch_tpu.quant.calibration.histogram import HALF, Histogram
from torch_tpu.quant.calibration.observer import Channels, Observation
from torch_tpu.quant.calibration.ranges import METHODS, Range
from torch_tpu.quant.weights.integers import Refinement, limits_of

FORMAT = "torch_tpu calibration table"
VERSION = 2  # adds widenings; a table with none is written as version 1
LARGEST = float(np.finfo(np.float32).max)
_REMEDY = "Restore the file, or calibrate again."
_WIDENED = ("tensor", "weights")
_CHANNEL_COLUMNS = ("min", "max", "mean", "mean_square")


def render(contents: Contents) -> str:
    header = {
        "format": FORMAT,
        "version": VERSION if contents.widenings else 1,
        "method": contents.method,
        "model": contents.model,
        "weights": contents.weights,
    }
    entries = contents.entries.items()
    sections: dict[str, dict[str, Any]] = {
        "ranges": {
            key: {**chosen._asdict(), "min": seen.minimum, "max": seen.maximum} for key, (chosen, seen) in entries
        },
        "statistics": {key: _statistics(seen) for key, (_, seen) in entries},
        "refined": {key: _refined(refinement) for key, refinement in contents.refinements.items()},
    }
    if contents.widenings:
        sections["widened"] = {_title(each): {"bits": each.bits, "share": each.share} for each in contents.widenings}
    optional = {"origins": contents.origins, "attributes": contents.attributes}
    sections |= {title: dict(section) for title, section in optional.items() if section}
    parts = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in header.items()]
    for title, section in sections.items():
        lines = (f"\n    {json.dumps(key)}: {json.dumps(section[key])}" for key in sorted(section))
        parts.append(f'  "{title}": {{' + ",".join(lines) + "\n  }")
    return "{\n" + ",\n".join(parts) + "\n}\n"


def _title(widening: Widening) -> str:
    return f"{_WIDENED[widening.of_weights]} {widening.key}"


def _statistics(seen: Observation) -> dict[str, Any]:
    fields: dict[str, Any] = {"infinite": seen.infinite, "sites": sorted(seen.sites)}
    fields |= {"readers": sorted(seen.readers), "layer": seen.layer}
    if histogram := seen.histogram:
        first = int(np.argmax(histogram.counts > 0))
        counts = np.trim_zeros(histogram.counts[first:], "b").tolist()
        fields["histogram"] = {
            "exponent": histogram.exponent,
            "zeros": histogram.zeros,
            "first": first - HALF,
            "counts": counts,
        }
    if channels := seen.channels:
        columns = channels.minimum, channels.maximum, channels.mean, channels.mean_square
        shortest = (list(map(float, column.astype(np.float32).astype(str))) for column in columns)
        fields["channels"] = {"count": channels.count, **dict(zip(_CHANNEL_COLUMNS, shortest, strict=True))}
    return fields


def _refined(refinement: Refinement) -> dict[str, Any]:
    """`data` is the f32 scales, the f32 corrections, and the integers, which at four bits go two to a byte."""
    integers: np.ndarray = refinement.integers.ravel().view(np.uint8)
    if refinement.bits == 4:
        pairs = np.append(integers, np.zeros(len(integers) % 2, np.uint8)).reshape(-1, 2)
        integers = pairs[:, 0] & 15 | pairs[:, 1] << 4
    data = np.array([refinement.scales, refinement.correction], "<f4").tobytes() + integers.tobytes()
    return {
        "recipe": refinement.recipe,
        "bits": refinement.bits,
        "shape": refinement.integers.shape,
        "crc32": zlib.crc32(data),
        "data": base64.b64encode(data).decode(),
    }


def parse(text: str, path: str) -> Contents:
    document = _document(text, path)
    section = key = "version"
    try:
        _demand(type(document[key]) is int and 1 <= document[key] <= VERSION, "it is not a known version")
        _demand(document[section := (key := "method")] in METHODS, f"it is not a known method ({', '.join(METHODS)})")
        for key in ("model", "weights"):
            _demand(isinstance(document[section := key], str), "it is not text")
        document = {"refined": {}, "widened": {}, "origins": {}, "attributes": {}} | document
        for key in ("statistics", "refined", "widened", "origins", "attributes", "ranges"):
            _demand(isinstance(document[section := key], dict), "it is not an object")
        _demand(0 < len(document[key]) <= MAX_TENSORS, f"a table has 1 to {MAX_TENSORS:,} tensors")
        entries, refinements, widenings = {}, {}, []
        for key, fields in document[section].items():
            entries[key] = _entry(fields)
        for key, fields in document[section := "statistics"].items():
            _demand(key in entries, "it has no range")
            entries[key] = Entry(entries[key].range, _observation(entries[key].seen, fields))
        for key, fields in document[section := "refined"].items():
            refinements[key] = _refinement(fields)
        for key, fields in document[section := "widened"].items():
            widenings.append(_widening(key, fields))
        for key, fields in document[section := "origins"].items():  # noqa: B007 - the error below names it
            _demand(isinstance(fields, str), "its key is not text")
        for key, fields in document[section := "attributes"].items():  # noqa: B007
            _demand(fields is None or type(fields) in (int, float), "it is not a number")
        plain = {name: document[name] for name in ("method", "model", "weights", "origins", "attributes")}
        return Contents(entries, refinements=refinements, widenings=strongest(widenings), **plain)
    except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else f"{error!s:.200}"
        line = text.count("\n", 0, max(text.find(json.dumps(key), max(text.find(f'"{section}"'), 0)), 0)) + 1
        raise TpuError(
            f"{path}, line {line}: {key!r:.200} is damaged in this calibration table: {cause}. {_REMEDY}"
        ) from None


def _document(text: str, path: str) -> dict[str, Any]:
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise TpuError(f"{path}, line {error.lineno}: not a whole calibration table ({error.msg}). {_REMEDY}") from None
    except (RecursionError, ValueError) as error:
        raise TpuError(f"{path} is not a calibration table ({error}). {_REMEDY}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise TpuError(
            f'{path} is not a calibration table: its "format" is not "{FORMAT}". '
            "Pass a file that CalibrationTable.save wrote."
        )
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise TpuError(f"{path} has table format {version}, newer than this torch_tpu's {VERSION}. Upgrade torch_tpu.")
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = {}
    for name, value in pairs:
        _demand(name not in fields, f"{name!r:.200} stands twice")
        fields[name] = value
    return fields


def _demand(holds: Any, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)


def _number(value: Any) -> float:
    if type(value) not in (int, float) or not abs(value) <= LARGEST:
        raise ValueError(f"{value!r:.40} is not a finite number")
    return float(value)


def _whole(value: Any, low: int, high: int) -> int:
    if type(value) is not int or not low <= value <= high:
        raise ValueError(f"{value!r:.40} is not a whole number from {low} to {high}")
    return value


def _entry(fields: dict[str, Any]) -> Entry:
    low, high, threshold, least, most = (_number(fields[name]) for name in ("low", "high", "threshold", "min", "max"))
    _demand(low <= high and threshold >= 0 and least <= most, "a range is upside down")
    return Entry(Range(min(low, 0.0), max(high, 0.0), threshold), Observation(least, most))


def _observation(extremes: Observation, fields: dict[str, Any]) -> Observation:
    histogram = channels = None
    if stored := fields.get("histogram"):
        first, counts = _whole(stored["first"], -HALF, HALF - 1) + HALF, np.zeros(2 * HALF, np.int64)
        _demand(first + len(stored["counts"]) <= 2 * HALF, "the histogram is too long")
        counts[first : first + len(stored["counts"])] = [_whole(count, 0, 2**48) for count in stored["counts"]]
        histogram = Histogram(_whole(stored["exponent"], -120, 120), counts, _whole(stored["zeros"], 0, 2**60))
    if stored := fields.get("channels"):
        count = _whole(stored["count"], 1, 2**60)
        columns = np.array([list(map(_number, stored[name])) for name in _CHANNEL_COLUMNS], np.float32)
        possible = columns.size and (columns[0] <= columns[1]).all() and (columns[3] >= 0).all()
        _demand(possible, "a channel is impossible")
        channels = Channels(count, columns[0], columns[1], *(columns[2:].astype(np.float64) * count))
    sites, readers, layer = fields.get("sites", []), fields.get("readers", []), fields.get("layer", "")
    texts = isinstance(sites, list) and isinstance(readers, list) and [*sites, *readers, layer]
    _demand(texts and all(isinstance(text, str) for text in texts), "its sites, readers or layer are not text")
    _demand(isinstance(infinite := fields.get("infinite", False), bool), "infinite is neither true nor false")
    names = frozenset(sites), frozenset(readers), layer
    return Observation(extremes.minimum, extremes.maximum, histogram, channels, infinite, *names)


def _widening(title: str, fields: dict[str, Any]) -> Widening:
    what, _, key = title.partition(" ")
    _demand(what in _WIDENED, "it is neither a tensor nor weights")
    _demand(fields["bits"] in ((16,) if what == "weights" else (16, 32)), "it has an impossible number of bits")
    return Widening(key, what == "weights", int(fields["bits"]), _number(fields["share"]))


def _refinement(fields: dict[str, Any]) -> Refinement:
    bits, (rows, depth) = _whole(fields["bits"], 4, 8), (_whole(size, 1, 2**31) for size in fields["shape"])
    data = base64.b64decode(fields["data"], validate=True)
    _demand(bits in (4, 8) and isinstance(fields["recipe"], str), "its bits or recipe are impossible")
    _demand(len(data) == 8 * rows + math.ceil(rows * depth * bits / 8), "its weights do not fill their shape")
    _demand(zlib.crc32(data) == fields["crc32"], "its checksum is wrong")
    scales, correction = reals = np.frombuffer(data, "<f4", 2 * rows).astype(np.float32).reshape(2, rows)
    integers = np.frombuffer(data, np.int8, offset=8 * rows)
    if bits == 4:
        integers = np.stack([integers << 4 >> 4, integers >> 4], 1).ravel()[: rows * depth]
    sound = np.isfinite(reals).all() and scales.min() > 0 and integers.min() >= limits_of(bits)[0]
    _demand(sound, "a weight or scale is out of range")
    return Refinement(fields["recipe"], bits, integers.reshape(rows, depth).copy(), scales, correction)
