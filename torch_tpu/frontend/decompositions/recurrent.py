"""LSTM, GRU and plain RNN layers: one linear layer over all steps, then a scan."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from torch_tpu.frontend.decompositions.registry import decomposes
from torch_tpu.frontend.recorder import Recorder
from torch_tpu.fx_ir.graph import aten

# From the recurrent weight and bias, the projection, the states and one step's input terms, to the new states.
Cell = Callable[..., list[Tensor]]


def _lstm_step(weight: Tensor, bias: Any, projection: Any, hidden: Tensor, cell: Tensor, terms: Tensor) -> list[Tensor]:
    admit, forget, candidate, emit = (terms + linear(hidden, weight, bias)).chunk(4, -1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    hidden = emit.sigmoid() * cell.tanh()
    return [hidden if projection is None else linear(hidden, projection), cell]


def _gru_step(weight: Tensor, bias: Any, _: Any, hidden: Tensor, terms: Tensor) -> list[Tensor]:
    split = 2 * hidden.shape[-1]
    recurrent = linear(hidden, weight, bias)
    reset, update = (terms[..., :split] + recurrent[..., :split]).sigmoid().chunk(2, -1)
    candidate = (terms[..., split:] + reset * recurrent[..., split:]).tanh()
    return [candidate + update * (hidden - candidate)]


def _rnn_step(activation: Any, weight: Tensor, bias: Any, _: Any, hidden: Tensor, terms: Tensor) -> list[Tensor]:
    return [activation(terms + linear(hidden, weight, bias))]


def _layers(
    step: Cell,
    t: Recorder,
    x: Tensor,
    initial: Sequence[Tensor],
    weights: Sequence[Tensor],
    biased: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    if train and dropout > 0:
        t.refuse_training()
    directions = 1 + bidirectional
    each = len(weights) // (layers * directions)
    x, finals = x.transpose(0, 1) if batch_first else x, []
    for layer in range(layers):
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            own = weights[index * each : (index + 1) * each]
            input_bias, bias = own[2:4] if biased else (None, None)
            inner = [
                w if w is None else w.to("cpu", torch.float32) for w in (own[1], bias, own[-1] if each % 2 else None)
            ]

            def body(*args: Tensor, inner: list[Any] = inner) -> list[Tensor]:
                states = step(*inner, *args)
                return [*states, states[0]]

            reverse = index % directions == 1
            with t.scope(f"l{layer}_reverse" if reverse else f"l{layer}"):
                *states, output = t.scan(body, [s[index] for s in initial], [linear(x, own[0], input_bias)], reverse)
            finals.append(states)
            outputs.append(output)
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return (x.transpose(0, 1) if batch_first else x, *(torch.stack(states) for states in zip(*finals, strict=True)))


def _sequence_op(step: Cell, t: Recorder, x: Tensor, initial: Any, weights: Sequence[Tensor], *options: Any) -> Any:
    if not t.is_constant(weights) or x.dtype == torch.float64 or not x.numel():
        return NotImplemented
    return _layers(step, t, x, [initial] if isinstance(initial, Tensor) else initial, weights, *options)


decomposes(aten.lstm.input)(partial(_sequence_op, _lstm_step))
decomposes(aten.gru.input)(partial(_sequence_op, _gru_step))
decomposes(aten.rnn_tanh.input)(partial(_sequence_op, partial(_rnn_step, torch.tanh)))
decomposes(aten.rnn_relu.input)(partial(_sequence_op, partial(_rnn_step, torch.relu)))


@decomposes(aten.lstm_cell)
def _lstm_cell(t: Recorder, x: Tensor, states: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any, b_hh: Any) -> Any:
    return tuple(_lstm_step(w_hh, b_hh, None, states[0], states[1], linear(x, w_ih, b_ih)))


@decomposes(aten.gru_cell)
def _gru_cell(t: Recorder, x: Tensor, hidden: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any, b_hh: Any) -> Tensor:
    return _gru_step(w_hh, b_hh, None, hidden, linear(x, w_ih, b_ih))[0]
