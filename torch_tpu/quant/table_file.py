"""The calibration table's file: JSON, with the ranges first, one tensor to a line, and the statistics after them."""

import json
import math
from typing import Any

import numpy as np

from torch_tpu.ir.errors import TpuError
from torch_tpu.quant.histogram import HALF, Histogram
from torch_tpu.quant.observer import Channels, Observation
from torch_tpu.quant.ranges import METHODS, Range
from torch_tpu.quant.table import Contents, Entry

FORMAT = "torch_tpu calibration table"
VERSION = 1
_LARGEST = float(np.finfo(np.float32).max)


def render(contents: Contents) -> str:
    header = {
        "format": FORMAT,
        "version": VERSION,
        "method": contents.method,
        "model": contents.model,
        "weights": contents.weights,
    }
    entries = sorted(contents.entries.items())
    sections = {
        "ranges": {
            key: {**chosen._asdict(), "min": seen.minimum, "max": seen.maximum} for key, (chosen, seen) in entries
        },
        "statistics": {key: _statistics(seen) for key, (_, seen) in entries},
    }
    parts = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in header.items()]
    for title, section in sections.items():
        lines = (f"    {json.dumps(key)}: {json.dumps(value)}" for key, value in section.items())
        parts.append(f'  "{title}": {{\n' + ",\n".join(lines) + "\n  }")
    return "{\n" + ",\n".join(parts) + "\n}\n"


def _statistics(seen: Observation) -> dict[str, Any]:
    fields: dict[str, Any] = {"infinite": seen.infinite, "sites": sorted(seen.sites)}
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
        columns = {
            "min": channels.minimum,
            "max": channels.maximum,
            "mean": channels.mean,
            "mean_square": channels.mean_square,
        }
        shortest = {name: list(map(float, column.astype(np.float32).astype(str))) for name, column in columns.items()}
        fields["channels"] = {"count": channels.count, **shortest}
    return fields


def parse(text: str, path: str) -> Contents:
    remedy = "Restore the file, or calibrate again."
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise TpuError(f"{path}, line {error.lineno}: not a whole calibration table ({error.msg}). {remedy}") from None
    except (RecursionError, ValueError) as error:
        raise TpuError(f"{path} is not a calibration table ({error}). {remedy}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise TpuError(f"{path} is not a calibration table. Pass a file that CalibrationTable.save wrote.")
    version, key = document.get("version"), "version"
    if type(version) is int and version > VERSION:
        raise TpuError(f"{path} has table format {version}, newer than this torch_tpu's {VERSION}. Upgrade torch_tpu.")
    try:
        _demand(version == VERSION, "it is not a known version")
        key = "method"
        _demand(document["method"] in METHODS, "it is not a known method")
        labels = [document[key := name] for name in ("model", "weights")]
        _demand(all(isinstance(label, str) for label in labels), "it is not text")
        ranges, statistics = document[key := "ranges"], document[key := "statistics"]
        _demand(bool(ranges) and set(statistics) <= set(ranges), "a tensor has no range")
        entries = {}
        for key, fields in ranges.items():
            entries[key] = _entry(fields, statistics.get(key, {}))
        return Contents(entries, document["method"], *labels)
    except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        line = text.count("\n", 0, max(text.find(json.dumps(key)), 0)) + 1
        raise TpuError(
            f"{path}, line {line}: {key!r} is damaged in this calibration table: {cause}. {remedy}"
        ) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    _demand(len(fields) == len(pairs), "a name stands twice")
    return fields


def _demand(holds: Any, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)


def _number(value: Any) -> float:
    _demand(
        type(value) in (int, float) and math.isfinite(value) and abs(value) <= _LARGEST,
        f"{value!r:.40} is not a finite number",
    )
    return float(value)


def _whole(value: Any, low: int, high: int) -> int:
    _demand(type(value) is int and low <= value <= high, f"{value!r:.40} is not a whole number from {low} to {high}")
    return value


def _entry(fields: dict[str, Any], statistics: dict[str, Any]) -> Entry:
    low, high, threshold, least, most = (_number(fields[name]) for name in ("low", "high", "threshold", "min", "max"))
    _demand(low <= high and threshold >= 0 and least <= most, "a range is upside down")
    histogram = channels = None
    if stored := statistics.get("histogram"):
        first, counts = _whole(stored["first"], -HALF, HALF - 1) + HALF, np.zeros(2 * HALF, np.int64)
        _demand(first + len(stored["counts"]) <= 2 * HALF, "the histogram is too long")
        counts[first : first + len(stored["counts"])] = [_whole(count, 0, 2**50) for count in stored["counts"]]
        histogram = Histogram(_whole(stored["exponent"], -120, 120), counts, _whole(stored["zeros"], 0, 2**60))
    if stored := statistics.get("channels"):
        count, names = _whole(stored["count"], 1, 2**60), ("min", "max", "mean", "mean_square")
        columns = np.array([[_number(value) for value in stored[name]] for name in names], np.float32)
        _demand(
            columns.size and (columns[0] <= columns[1]).all() and (columns[3] >= 0).all(), "a channel is impossible"
        )
        channels = Channels(count, columns[0], columns[1], *(columns[2:].astype(np.float64) * count))
    sites = frozenset(map(str, statistics.get("sites", ())))
    seen = Observation(least, most, histogram, channels, bool(statistics.get("infinite")), sites)
    return Entry(Range(min(low, 0.0), max(high, 0.0), threshold), seen)
