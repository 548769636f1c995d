"""One name for each layer of the report. Ops, tensors, buffers and the table's keys each have their own for it."""

from dataclasses import replace

from torch_tpu.diagnostics.comparison import Comparison
from torch_tpu.diagnostics.memory_use import weight_readers
from torch_tpu.ir.executable import Executable
from torch_tpu.ir.graph import Graph
from torch_tpu.quant.calibration.table import CalibrationTable


def _layers_by_key(table: CalibrationTable, graph: Graph) -> dict[str, str]:
    """A loop's body numbers its inputs as the model does. They keep their keys, as the names are taken."""
    taken, layers = {"", *(port.tensor.name for port in graph.inputs if not port.is_float)}, {}
    for key, entry in table._contents.entries.items():
        if entry.seen.layer not in taken:
            layers[key] = entry.seen.layer
            taken.add(entry.seen.layer)
    return layers


class Names:
    """An input or a state goes by its port's name, and the ops that one layer became by that layer's."""

    def __init__(self, executable: Executable, comparison: Comparison | None, table: CalibrationTable | None) -> None:
        graph, layers = executable.graph, comparison.layers[::-1] if comparison else []
        self._ports = {port.tensor.name: port.name for port in graph.inputs}
        self._ports |= {old.tensor.name: state.name for state, old, _ in graph.state_ports}
        self._keys = {} if table is None else _layers_by_key(table, graph)
        self._keys |= {layer.key: layer.name for layer in layers}
        self._layers = {name: name for name in (*self._keys.values(), *self._ports, *(s.name for s in graph.states))}
        self._layers |= {op: layer.name for layer in layers for op in layer.ops}
        self._makers = {y.name: op.name for op in (*executable.ops, *graph.walk()) for y in op.outputs}
        self._states = {old.tensor.name for _, old, _ in graph.state_ports}
        self._weights = weight_readers(executable)
        self._known = {self.of_op(op.name) for op in executable.ops}
        self._numbers: dict[str, int] = {}

    def of_op(self, name: str) -> str:
        """An op that helps a layer has its name with a role or a count after it, as in `norm.u8` or `pool~1`."""
        owner = name.rpartition(".")[0]
        stems = name, name.partition("~")[0], owner, owner.partition("~")[0]
        layer = next((self._layers[stem] for stem in stems if stem in self._layers), name)
        return self._ports.get(layer, layer)

    def of_tensor(self, name: str) -> str:
        """The layer that makes a tensor, or reads a constant."""
        return self._ports.get(name) or self.of_op(self._makers.get(name) or self._weights.get(name, name))

    def of_key(self, key: str) -> str:
        """An older table holds no names. A key then tells its layer only if that is a whole module."""
        path = key.rpartition(":")[0]
        guess = path if path in self._known and "<" not in key and "#" not in key else key
        layer = self._keys.get(key, guess)
        return self._ports.get(layer, layer)

    def role_of(self, tensor: str) -> str:
        if tensor in self._states:
            return "state"
        return "weights" if tensor in self._weights and tensor not in self._makers else "activation"

    def renamed(self, comparison: Comparison) -> Comparison:
        layers = [replace(layer, name=self._ports.get(layer.name, layer.name)) for layer in comparison.layers]
        return replace(comparison, layers=layers)

    def number(self, name: str) -> int:
        """The page's script refers to a layer by its place in `numbered`."""
        return self._numbers.setdefault(name, len(self._numbers))

    @property
    def numbered(self) -> list[str]:
        return list(self._numbers)
