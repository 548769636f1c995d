"""Finds the parts of an output, such as a detector's boxes and its scores, from its values alone.

Slices along one axis form a part when a gap parts their peaks from those of the louder slices. They need not be
adjacent, and a part may have parts of its own, along any axis.
"""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

Part = tuple[np.ndarray, ...]  # the indices that it takes along each axis

LEAST_VALUES = 8  # fewer have no mean or peak to speak of
_GAP = 4.0  # between two parts' peaks. The channels of one layer lie closer than this to their neighbours in size
_LEAST_SHARE = 1 / 32  # of an axis. Fewer quiet slices are a layer's idle channels
_LEAST_ACTIVE = 1 / 4  # of a quiet part's values are not zero, or it is what a ReLU has switched off
_UNLIKELY = 1e-3  # probabilities that are all below this only say "no"
_DEAD = 1e-20  # a slice that stays below this is a channel that training has killed, and counts as zeros
_DEPTH = 4
_LISTED = 4  # indices in a part's name


def parts_of(values: np.ndarray) -> Iterator[Part]:
    """The parts worth judging alone. The values must be finite, and the whole is not among the results."""
    return _parts(values, tuple(np.arange(size) for size in values.shape), _DEPTH)


def part_name(part: Part, shape: tuple[int, ...]) -> str:
    """As it would be indexed: `[:, 4:84]`."""
    return f"[{', '.join(map(_index_text, part, shape))}]"


def _parts(values: np.ndarray, place: Part, depth: int) -> Iterator[Part]:
    if not depth or values.size <= LEAST_VALUES or _are_probabilities(values, 1.0):
        return
    sizes = np.abs(values)
    divisions = [(*found, axis) for axis in range(values.ndim) if (found := _division(sizes, axis))]
    if not divisions:
        return
    _, sides, axis = max(divisions, key=lambda division: division[0])
    for side in sides:
        own, part = values.take(side, axis), (*place[:axis], place[axis][side], *place[axis + 1 :])
        if own.size >= LEAST_VALUES and not _are_probabilities(own, _UNLIKELY):
            yield part
            yield from _parts(own, part, depth - 1)


def _are_probabilities(values: np.ndarray, most: float) -> bool:
    """Probabilities share one scale, on which the small ones do not matter."""
    return bool(values.min() >= 0 and values.max() <= most)


def _division(sizes: np.ndarray, axis: int) -> tuple[float, tuple[np.ndarray, np.ndarray]] | None:
    """The first gap below the loudest slices, with the indices above and below it. Slices of zeros are in neither."""
    peaks = _peaks(sizes, axis)
    falling = np.sort(peaks[peaks > _DEAD])[::-1]
    for last in np.flatnonzero(falling[:-1] / _GAP >= falling[1:]):
        loud = peaks >= falling[last]
        quiet = np.flatnonzero(~loud & (peaks > _DEAD))
        own = sizes.take(quiet, axis)
        enough = np.count_nonzero(own) >= max(LEAST_VALUES, _LEAST_ACTIVE * own.size)
        if enough and len(quiet) >= _LEAST_SHARE * len(falling):
            return float(falling[last]) / float(falling[last + 1]), (np.flatnonzero(loud), quiet)
    return None


def _peaks(sizes: np.ndarray, axis: int) -> np.ndarray:
    """Each slice's largest value. A slice of very few may be small by chance, so it counts its neighbours' too."""
    peaks = sizes.max(tuple(other for other in range(sizes.ndim) if other != axis))
    reach = LEAST_VALUES // (2 * (sizes.size // len(peaks)) + 1)
    return sliding_window_view(np.pad(peaks, reach, "reflect"), 2 * reach + 1).max(-1)


def _index_text(indices: np.ndarray, size: int) -> str:
    if len(indices) == size:
        return ":"
    if len(indices) == 1:
        return str(indices[0])
    steps = np.unique(np.diff(indices))
    if len(steps) == 1:
        return f"{indices[0]}:{indices[-1] + 1}" + (f":{steps[0]}" if steps[0] > 1 else "")
    return f"[{', '.join(map(str, indices[:_LISTED]))}{', ...' if len(indices) > _LISTED else ''}]"
