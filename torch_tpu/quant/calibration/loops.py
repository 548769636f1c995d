"""Python loops, which tracing unrolls: their recurrent states, and their ranges at lengths not seen in calibration."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

from torch_tpu.ir import ops
from torch_tpu.ir.float_graph import Origin
from torch_tpu.ir.layer import Layer
from torch_tpu.ir.tensors import Tensor
from torch_tpu.quant.calibration.contents import Contents, Entry, merged_entry
from torch_tpu.quant.calibration.observer import Observation
from torch_tpu.quant.calibration.ranges import choose_range

_LEAST_ROUNDS = 3
_LONGEST_ROUND = 4  # ops from one decay of a state to the next

K = TypeVar("K")
Statement = tuple[str, str]


def _statement(key: str, site: str) -> Statement:
    """What all rounds of a loop share: the module, the op and the source line."""
    return re.sub(r"#\d+", "", key), site


def _module(layer: Layer) -> str:
    return layer.key.rpartition(":")[0]


def recurrent_ops(graph: Sequence[ops.Op], layers: Mapping[Tensor, Layer]) -> set[ops.Op]:
    """The elementwise ops that carry a value from a product to the same product in the loop's next round."""
    users: dict[Tensor, list[ops.Op]] = defaultdict(list)
    for op in graph:
        if isinstance(op, ops.Mul | ops.WeightedSum | ops.Reshape):
            for x in op.inputs:
                users[x].append(op)

    def statement(op: ops.Op) -> Statement:
        return _statement(layers[op.output].key, layers[op.output].site)

    def rounds(path: list[ops.Op]) -> Iterator[list[ops.Op]]:
        for user in users[path[-1].output][:8]:
            if isinstance(user, ops.Mul) and statement(user) == statement(path[0]):
                yield [*path, user]
            elif len(path) < _LONGEST_ROUND:
                yield from rounds([*path, user])

    found: dict[Statement, list[list[ops.Op]]] = defaultdict(list)
    for op in graph:
        if isinstance(op, ops.Mul):
            found[statement(op)] += rounds([op])
    return {op for paths in found.values() if len(paths) >= _LEAST_ROUNDS for path in paths for op in path}


def find_entries(table: Contents, origins: Mapping[K, Origin]) -> dict[K, Entry]:
    """Each tensor's entry in the table.

    Keys count a module's ops, so they shift when a loop in it runs for another number of rounds. The source lines then
    stop matching, and each of that module's tensors takes all that its statement computed in calibration.
    Where a graph is cut elsewhere than it was then, its inputs have other keys, and take what their readers read.
    """
    by_reader: dict[str, dict[str, Entry]] = defaultdict(dict)
    by_statement: dict[Statement, list[Observation]] = defaultdict(list)
    for key, entry in table.entries.items():
        for site in entry.seen.sites:
            by_statement[_statement(key, site)].append(entry.seen)
        for reader in entry.seen.readers:
            by_reader[reader][key] = entry

    def own(layer: Layer) -> Entry | None:
        entry = table.entries.get(layer.key)
        return entry if entry and (not layer.site or not entry.seen.sites or layer.site in entry.seen.sites) else None

    @functools.cache
    def pooled(statement: Statement) -> Entry | None:
        if statement not in by_statement:
            return None
        seen = functools.reduce(Observation.merged, by_statement[statement])
        return Entry(choose_range(seen, table.method), seen)

    def borrowed(layer: Layer) -> Entry | None:
        """A computed tensor may only borrow from a graph's input, as it was if it ran outside the graphs."""
        read = next((by_reader[reader] for reader in layer.readers if reader in by_reader), {})
        found = [entry for key, entry in read.items() if layer.borrows or "<input" in key]
        return merged_entry(found) if found and layer.key not in read else None

    required = [layer for layer, _, is_required in origins.values() if is_required]
    shifted = {_module(layer) for layer in required if not own(layer) and pooled(_statement(layer.key, layer.site))}
    entries = {}
    for x, (layer, _, is_required) in origins.items():
        if _module(layer) not in shifted or not layer.site:
            entries[x] = own(layer)
        elif is_required:
            entries[x] = pooled(_statement(layer.key, layer.site))
        if "<input" in layer.key or (is_required and not entries.get(x)):
            entries[x] = borrowed(layer) or entries.get(x)
    return {x: entry for x, entry in entries.items() if entry}
