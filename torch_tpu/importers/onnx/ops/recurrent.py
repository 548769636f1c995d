"""LSTM, GRU and RNN, through torch's whole recurrent ops."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tpu.importers.onnx.graph import Node
from torch_tpu.importers.onnx.registry import only, op
from torch_tpu.ir.errors import TpuError

_GATES_IN_TORCH_ORDER = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}
_ACTIVATIONS = {"LSTM": [["sigmoid", "tanh", "tanh"]], "GRU": [["sigmoid", "tanh"]], "RNN": [["tanh"], ["relu"]]}


def _refused_variant(node: Node) -> str | None:
    if node.input(7):
        return "peepholes"
    names = [name.lower() for name in node.attributes.get("activations", [])]
    if names and not any(names in (usual, usual * 2) for usual in _ACTIVATIONS[node.op]):
        return "other activations"
    return only(direction=("forward", "reverse", "bidirectional"), input_forget=(0,), layout=(0, 1))(node)


@op("LSTM", "GRU", "RNN", lists=("sequence_lens",), max_outputs=3, limit=_refused_variant)
def recurrent(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    sequence_lens: list[int] | None = None,
    hidden: Tensor | None = None,
    cell: Tensor | None = None,
    *,
    activations: list[str] | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
    op: str,
) -> Any:
    directions, width = recurrence.shape[0], recurrence.shape[2]
    x = x.transpose(0, 1) if layout else x
    zeros = x.new_zeros(directions, x.shape[1], width)
    states = [zeros if state is None else state.transpose(0, 1) if layout else state for state in (hidden, cell)]
    bias = x.new_zeros(directions, 2 * weight.shape[1]) if bias is None else bias
    parameters = [
        torch.cat([part[gate * width : (gate + 1) * width] for gate in _GATES_IN_TORCH_ORDER[op]])
        for side in range(directions)
        for part in (weight[side], recurrence[side], *bias[side].chunk(2))
    ]
    cell_kind = "early reset" if op == "GRU" and not linear_before_reset else op
    cell_kind = "relu" if activations and activations[0].lower() == "relu" else cell_kind
    if sequence_lens is None or all(length == x.shape[0] for length in sequence_lens):
        result, *finals = _whole(x, states, parameters, cell_kind, direction)
    else:
        result, *finals = _ragged(x, states, parameters, cell_kind, direction, sequence_lens)
    result = result.unflatten(2, (directions, width))
    if layout:
        return result.transpose(0, 1), *[state.transpose(0, 1) for state in finals]
    return result.transpose(1, 2), *finals


def _whole(x: Tensor, states: list[Tensor], parameters: list[Tensor], kind: str, direction: str) -> list[Tensor]:
    x = x.flip(0) if direction == "reverse" else x
    settings = (parameters, True, 1, 0.0, False, direction == "bidirectional", False)
    if kind == "LSTM":
        result, *finals = torch.lstm(x, states, *settings)
    elif kind == "early reset":
        result, *finals = _gru_with_early_reset(x, states[0], parameters)
    else:
        result, *finals = {"GRU": torch.gru, "RNN": torch.rnn_tanh, "relu": torch.rnn_relu}[kind](
            x, states[0], *settings
        )
    return [result.flip(0) if direction == "reverse" else result, *finals]


def _ragged(
    x: Tensor, states: list[Tensor], parameters: list[Tensor], kind: str, direction: str, lengths: list[int]
) -> list[Tensor]:
    """Each row runs for its own length, and gives zeros after it. An empty one ends in zeros, as in ONNX Runtime."""
    if len(lengths) != x.shape[1] or not all(0 <= length <= x.shape[0] for length in lengths):
        raise TpuError(
            f"The sequence lengths {lengths} do not fit {x.shape[0]} steps of {x.shape[1]} rows. Pass those."
        )
    rows = []
    for row, length in enumerate(lengths):
        own = [state[:, row : row + 1] for state in states]
        result, *finals = _whole(x[: max(length, 1), row : row + 1], own, parameters, kind, direction)
        parts = [F.pad(result, (0, 0, 0, 0, 0, x.shape[0] - result.shape[0])), *finals]
        rows.append(parts if length else [torch.zeros_like(part) for part in parts])
    return [torch.cat([parts[index] for parts in rows], 1) for index in range(len(rows[0]))]


def _gru_with_early_reset(x: Tensor, initial: Tensor, parameters: list[Tensor]) -> tuple[Tensor, Tensor]:
    """ONNX's default GRU resets the state before multiplying it, which torch's cannot, so its steps are unrolled."""
    results, finals, gates = [], [], 2 * initial.shape[2]
    for side in range(initial.shape[0]):
        weight, recurrence, input_bias, hidden_bias = parameters[4 * side : 4 * side + 4]
        state, steps = initial[side], []
        for projected in F.linear(x.flip(0) if side else x, weight, input_bias + hidden_bias).unbind(0):
            reset, update = torch.sigmoid(projected[:, :gates] + F.linear(state, recurrence[:gates])).chunk(2, 1)
            candidate = torch.tanh(projected[:, gates:] + F.linear(reset * state, recurrence[gates:]))
            state = candidate + update * (state - candidate)
            steps.append(state)
        results.append(torch.stack(steps[::-1] if side else steps))
        finals.append(state)
    return torch.cat(results, 2), torch.stack(finals)
