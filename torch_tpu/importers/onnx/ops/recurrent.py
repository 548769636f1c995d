"""LSTM, GRU and RNN, through torch's whole recurrent ops."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tpu.importers.onnx.graph import Node
from torch_tpu.importers.onnx.registry import only, op

_GATES_IN_TORCH_ORDER = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}
_ACTIVATIONS = {"LSTM": [["sigmoid", "tanh", "tanh"]], "GRU": [["sigmoid", "tanh"]], "RNN": [["tanh"], ["relu"]]}


def _refused_variant(node: Node) -> str | None:
    if node.input(7):
        return "peepholes"
    if node.input(4):
        return "sequence_lens"
    names = [name.lower() for name in node.attributes.get("activations", [])]
    if names and not any(names in (usual, usual * 2) for usual in _ACTIVATIONS[node.op]):
        return "other activations"
    return only(direction=("forward", "reverse", "bidirectional"), input_forget=(0,), layout=(0, 1))(node)


@op("LSTM", "GRU", "RNN", max_outputs=3, limit=_refused_variant)
def recurrent(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    sequence_lens: None = None,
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
    x = x.flip(0) if direction == "reverse" else x
    zeros = torch.zeros(directions, x.shape[1], width, dtype=x.dtype)
    states = [zeros if state is None else state.transpose(0, 1) if layout else state for state in (hidden, cell)]
    bias = torch.zeros(directions, 2 * weight.shape[1], dtype=x.dtype) if bias is None else bias
    parameters = [
        torch.cat([part[gate * width : (gate + 1) * width] for gate in _GATES_IN_TORCH_ORDER[op]])
        for side in range(directions)
        for part in (weight[side], recurrence[side], *bias[side].chunk(2))
    ]
    settings = (parameters, True, 1, 0.0, False, directions == 2, False)
    if op == "LSTM":
        result, *finals = torch.lstm(x, states, *settings)
    elif op == "RNN":
        run = torch.rnn_relu if activations and activations[0].lower() == "relu" else torch.rnn_tanh
        result, *finals = run(x, states[0], *settings)
    elif linear_before_reset:
        result, *finals = torch.gru(x, states[0], *settings)
    else:
        result, *finals = _gru_with_early_reset(x, states[0], parameters)
    result = (result.flip(0) if direction == "reverse" else result).unflatten(2, (directions, width))
    if layout:
        return result.transpose(0, 1), *[state.transpose(0, 1) for state in finals]
    return result.transpose(1, 2), *finals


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
