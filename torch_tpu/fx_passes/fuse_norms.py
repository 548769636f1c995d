"""Finds LayerNorm, RMSNorm and their like however they are spelt, since squares and roots do not survive 8 bits.

The nodes around a root are read as a polynomial in a tensor x, the mean of x, the mean of x² and that root. So
E[x²] − E[x]² is a variance as E[(x − E[x])²] is, and it does not matter where the weights are multiplied in.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from torch_tpu.fx_ir.composites import Fused, normalise
from torch_tpu.fx_ir.graph import arguments, aten, constant_of, is_f32, op_of, operand, shape_of
from torch_tpu.fx_ir.spelling import Spelling

# A root that is guarded by root + eps or max(root, eps) is taken as √(root² + eps²), which errs by eps / root at most.
_NEGLIGIBLE_EPS = 1e-9
_NEGLIGIBLE_IN_INTEGERS = 1.01e-5
_REACH = 16  # nodes from a root to its statistics, or to the result
_MOST_DEGREE = 2
_SUMS, _MEANS = (aten.add, aten.sub, aten.rsub), (aten.mean, aten.sum)
_FLOORS = (aten.relu, aten.maximum, aten.clamp, aten.clamp_min)
_POWERS = {aten.sqrt: 0.5, aten.rsqrt: -0.5, aten.reciprocal: -1}
_READ = {*_SUMS, *_FLOORS, *_POWERS, aten.mul, aten.div, aten.neg, aten.pow, aten.reshape, aten.expand}


class _Term(NamedTuple):
    """The power of each symbol."""

    x: int = 0
    mean: int = 0
    square: int = 0
    root: int = 0


_ONE, _X, _ROOT = _Term(), _Term(x=1), _Term(root=1)
_MEAN_OF = {_X: _Term(mean=1), _Term(x=2): _Term(square=1)}


class _Polynomial(NamedTuple):
    """Coefficients broadcast against the node. `rows` says, for each element, whose statistics it holds."""

    terms: dict[_Term, Tensor]
    rows: Tensor | None = None


class _NoNorm(Exception):
    pass


def fuse_norms(graph: fx.Graph, for_integers: bool = False) -> None:
    negligible = _NEGLIGIBLE_IN_INTEGERS if for_integers else _NEGLIGIBLE_EPS
    for root in [node for node in graph.nodes if _power(node) in (0.5, -0.5) and is_f32(node)]:
        for node, x in itertools.product(_results(root), dict.fromkeys(_subjects(operand(root), _REACH))):
            try:
                if not (node._erased or root._erased):
                    _Reader(x, root, negligible).fuse(node)
            except _NoNorm:
                continue


def _power(node: Any) -> float | None:
    if op_of(node) is aten.pow:
        exponent = constant_of(node.kwargs["exponent"])
        return float(exponent) if exponent is not None and exponent.numel() == 1 else None
    return _POWERS.get(op_of(node))


def _unviewed(node: fx.Node) -> fx.Node:
    while op_of(node) is aten.reshape:
        node = operand(node)
    return node


def _results(root: fx.Node) -> list[fx.Node]:
    """The arithmetic that follows a root, nearest first."""
    found = [root]
    for node in found:
        found += (user for user in node.users if op_of(user) in _READ and user not in found and len(found) < 2 * _REACH)
    return [node for node in found if op_of(node) in (*_SUMS, aten.mul, aten.div)]


def _subjects(node: fx.Node, reach: int) -> Iterator[fx.Node]:
    """The tensors whose statistics the node may hold: what is squared under a mean, before and after centring."""
    if op_of(node) in _MEANS:
        squared = _unviewed(operand(node))
        for base in squared.all_input_nodes[:1] if op_of(squared) in (aten.pow, aten.mul) else ():
            base = _unviewed(operand(base) if op_of(base) is aten.abs else base)
            yield from map(_unviewed, base.all_input_nodes if op_of(base) in _SUMS else ())
            yield base
    elif op_of(node) in _READ and reach:
        for source in node.all_input_nodes:
            yield from _subjects(source, reach - 1)


def _require(condition: Any) -> None:
    if not condition:
        raise _NoNorm


def _number(coefficient: Tensor | None) -> float:
    _require(coefficient is None or coefficient.numel() == 1)
    return 0.0 if coefficient is None else float(coefficient)


def _constant(value: float) -> _Polynomial:
    return _Polynomial({_ONE: torch.tensor(value, dtype=torch.float64)})


def _collected(terms: Any, *operands: _Polynomial) -> _Polynomial:
    """Like terms summed. The operands must agree on whose statistics meet at each element."""
    total: dict[_Term, Tensor] = {}
    for term, coefficient in terms:
        _require(term.x + term.mean + 2 * term.square <= _MOST_DEGREE)
        total[term] = total[term] + coefficient if term in total else coefficient
    rows = torch.broadcast_tensors(*(each.rows for each in operands if each.rows is not None))
    _require(all(torch.equal(rows[0], other) for other in rows[1:]))
    return _Polynomial({term: each for term, each in total.items() if each.any()}, rows[0] if rows else None)


def _product(a: _Polynomial, b: _Polynomial) -> _Polynomial:
    pairs = itertools.product(a.terms.items(), b.terms.items())
    return _collected(((_Term(*map(sum, zip(s, t, strict=True))), c * d) for (s, c), (t, d) in pairs), a, b)


def _sum(a: _Polynomial, b: _Polynomial) -> _Polynomial:
    return _collected((*a.terms.items(), *b.terms.items()), a, b)


def _reciprocal(a: _Polynomial) -> _Polynomial:
    _require(len(a.terms) == 1)
    ((term, coefficient),) = a.terms.items()
    _require(term == _Term(root=term.root))
    return _Polynomial({_Term(root=-term.root): 1 / coefficient}, a.rows)


class _Reader:
    """Reads nodes as polynomials in the statistics of `x`, and notes the axes and eps that they use."""

    def __init__(self, x: fx.Node, root: fx.Node, negligible: float) -> None:
        self.x, self.root, self.negligible = x, root, negligible
        self.known: dict[fx.Node, _Polynomial] = {}
        self.view: tuple[int, ...] = ()  # of x, in which the statistics are over `axis`
        self.axis, self.centre, self.eps = 0, False, 0.0

    def fuse(self, node: fx.Node) -> None:
        """Replaces the node if it is a norm of x, times a weight, plus a bias."""
        shape = shape_of(node)
        _require(is_f32(node) and math.prod(shape) == math.prod(shape_of(self.x)))
        terms, rows = self.read(node, 2 * _REACH)
        terms = dict(terms)
        weight, bias = terms.pop(_Term(x=1, root=-1), None), terms.pop(_ONE, None)
        if weight is None or rows is None:
            raise _NoNorm
        offset = terms.pop(_Term(mean=1, root=-1), 0 * weight)
        _require(not terms and torch.allclose(offset, -weight * self.centre, rtol=1e-6, atol=0))
        _require(torch.equal(rows.expand(shape).reshape(self.view), self._rows().expand(self.view)))
        s = Spelling(node)
        given = {"x": s.reshape(self.x, self.view), "dim": self.axis, "centre": self.centre, "eps": self.eps}
        uniform = weight.numel() == 1
        scaled = uniform and not math.isclose(float(weight), 1, rel_tol=1e-7)
        target = Fused(normalise, weight.view(1), 0 * weight.view(1)) if scaled else normalise
        y = s.reshape(s.add(target, "normal", self.view, **given), shape)
        y = y if uniform else s.add(aten.mul.Tensor, "weighted", shape, self=y, other=weight.float())
        s.finish(y if bias is None else s.add(aten.add.Tensor, "shifted", shape, self=y, other=bias.float(), alpha=1))

    def _rows(self) -> Tensor:
        sizes = [1 if axis == self.axis else size for axis, size in enumerate(self.view)]
        return torch.arange(math.prod(sizes)).view(sizes)

    def read(self, node: Any, reach: int) -> _Polynomial:
        if (value := constant_of(node)) is not None:
            _require(value.isfinite().all())
            return _Polynomial({_ONE: value.double()})
        if node not in self.known:
            _require(reach and is_f32(node))
            self.known[node] = self._read(node, reach - 1)
            # Broadcasting x itself would part its elements from their rows.
            holds_x = any(term.x for term in self.known[node].terms)
            _require(not holds_x or math.prod(shape_of(node)) == math.prod(shape_of(self.x)))
        return self.known[node]

    def _read(self, node: fx.Node, reach: int) -> _Polynomial:
        op, args = op_of(node), arguments(node)
        if node is self.x:
            return _Polynomial({_X: torch.ones((), dtype=torch.float64)})
        _require(op in (*_READ, *_MEANS) and not args.get("rounding_mode") and args.get("max") is None)
        source = operand(node)
        a = self.read(operand(source) if _power(node) == 2 and op_of(source) is aten.abs else source, reach)
        if op in _MEANS:
            return self._mean(node, a)
        if op is aten.reshape:
            return self._reshaped(node, a)
        if op in _FLOORS:
            return self._floored(a, self.read(args.get("other", args.get("min", 0)), reach))
        if (power := _power(node)) in (2, -1):
            return _product(a, a) if power == 2 else _reciprocal(a)
        if node is self.root:
            return self._root(a) if power == 0.5 else _reciprocal(self._root(a))
        if op in (aten.neg, aten.expand):
            return _product(a, _constant(-1)) if op is aten.neg else a
        _require("other" in args)
        b = self.read(args["other"], reach)
        if op in (aten.mul, aten.div):
            return _product(a, b if op is aten.mul else _reciprocal(b))
        a, b = (b, a) if op is aten.rsub else (a, b)
        total = _sum(a, _product(b, _constant(args["alpha"] if op is aten.add else -args["alpha"])))
        return self._guarded(total) if _ROOT in total.terms else total

    def _mean(self, node: fx.Node, a: _Polynomial) -> _Polynomial:
        shape = shape_of(operand(node))
        _require(shape and math.prod(shape) == math.prod(shape_of(self.x)))
        axes = sorted(axis % len(shape) for axis in arguments(node).get("dim") or range(len(shape)))
        first, end = axes[0], axes[-1] + 1
        length = math.prod(shape[axis] for axis in axes)
        _require(length == math.prod(shape[first:end]))
        if not self.view:
            self.view, self.axis = (*shape[:first], length, *shape[end:]), first
        _require((math.prod(shape[:first]), length) == (math.prod(self.view[: self.axis]), self.view[self.axis]))
        _require(a.rows is None or torch.equal(a.rows.expand(shape).reshape(self.view), self._rows().expand(self.view)))
        factor, terms = length if op_of(node) is aten.sum else 1, []
        for term, coefficient in a.terms.items():
            mean = _MEAN_OF.get(_Term(x=term.x), _ONE)
            averaged = _Term(0, term.mean + mean.mean, term.square + mean.square, term.root)
            terms.append((averaged, torch.tensor(_number(coefficient) * factor, dtype=torch.float64)))
        return _collected(terms, _Polynomial({}, self._rows().view(shape_of(node))))

    def _reshaped(self, node: fx.Node, a: _Polynomial) -> _Polynomial:
        def moved(x: Tensor) -> Tensor:
            return x.expand(shape_of(operand(node))).reshape(shape_of(node))

        terms = {term: each.view(()) if each.numel() == 1 else moved(each) for term, each in a.terms.items()}
        return _Polynomial(terms, None if a.rows is None else moved(a.rows))

    def _root(self, a: _Polynomial) -> _Polynomial:
        gain, centred, eps = (_number(a.terms.get(term)) for term in (_Term(square=1), _Term(mean=2), _ONE))
        _require(a.terms.keys() <= {_Term(square=1), _Term(mean=2), _ONE} and gain > 0 and eps >= 0)
        _require(not centred or math.isclose(gain, -centred, rel_tol=1e-6))
        self.centre, self.eps = bool(centred), eps / gain
        return _Polynomial({_ROOT: torch.tensor(gain**0.5, dtype=torch.float64)}, a.rows)

    def _floored(self, a: _Polynomial, floor: _Polynomial) -> _Polynomial:
        """max(variance, 0), which changes nothing, or max(root, eps)."""
        a, floor = (floor, a) if a.rows is None else (a, floor)
        _require(floor.terms.keys() <= {_ONE})
        if a.terms.keys() == {_ROOT}:
            return self._guarded(_sum(a, floor))
        gain, centred = (_number(a.terms.get(term)) for term in (_Term(square=1), _Term(mean=2)))
        _require(a.terms.keys() <= {_Term(square=1), _Term(mean=2)} and gain > 0 and gain + centred > -1e-6 * gain)
        _require(0 <= _number(floor.terms.get(_ONE)) <= self.negligible**2)
        return _sum(a, floor)

    def _guarded(self, a: _Polynomial) -> _Polynomial:
        gain, eps = _number(a.terms[_ROOT]), _number(a.terms.get(_ONE))
        _require(a.terms.keys() <= {_ROOT, _ONE} and gain > 0 and 0 <= eps <= self.negligible)
        self.eps += (eps / gain) ** 2
        return _Polynomial({_ROOT: a.terms[_ROOT]}, a.rows)
