"""A Hypothesis strategy for random PyTorch models. Each is Python source, so a failing one prints as its own repro."""

import math
from dataclasses import dataclass

import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from tests.harness import randomised

MOST_ELEMENTS = 3000
HOST_OPS = ("cummax", "logcumsumexp", "constant_pad_nd crops the whole input away")


@dataclass(frozen=True)
class Recipe:
    """Inputs are v0, v1 and so on. Each of `lines` makes the next value, and `outputs` are returned."""

    seed: int
    inputs: tuple[str, ...]
    layers: tuple[str, ...]
    lines: tuple[str, ...]
    outputs: tuple[str, ...]

    def source(self):
        layers = "".join(f"        m.layer{number} = {text}\n" for number, text in enumerate(self.layers))
        names = ", ".join(f"v{number}" for number in range(len(self.inputs)))
        body = "".join(f"        {line}\n" for line in self.lines)
        return (
            f"torch.manual_seed({self.seed})\n"
            f"class Net(nn.Module):\n    def __init__(m):\n        super().__init__()\n{layers}"
            f"    def forward(m, {names}):\n{body}        return {', '.join(self.outputs)},\n"
            f"model, inputs = randomised(Net()), [{', '.join(self.inputs)}]\n"
        )

    def build(self):
        """The model and its inputs."""
        scope = new_scope()
        exec(compile(self.source(), f"<recipe {hash(self)}>", "exec"), scope)  # Dynamo tells functions apart by file
        return scope["model"], scope["inputs"]

    def fresh_inputs(self):
        return [eval(text, new_scope()) for text in self.inputs]

    def __repr__(self):
        return f"\n{self.source()}"


def new_scope(**values):
    return {"__name__": __name__, "torch": torch, "nn": nn, "F": F, "randomised": randomised, **values}


class _Step:
    """What an op's maker draws its arguments with. It formats as the name of the operand, whose value is `x`."""

    def __init__(self, draw, name, values, layers):
        self.draw, self.name, self.values, self.layers, self.x = draw, name, values, layers, values[name]
        self.shape, self.rank = tuple(self.x.shape), self.x.ndim

    def __str__(self):
        return self.name

    def pick(self, *choices):
        return choices[self.number(0, len(choices) - 1)]

    def number(self, low, high):
        return self.draw(st.integers(low, high))

    def numbers(self, count, low, high):
        return tuple(self.number(low, high) for _ in range(count))

    def flag(self):
        return self.draw(st.booleans())

    def axis(self):
        return self.number(-self.rank, self.rank - 1)

    def axes(self):
        return tuple(self.draw(st.permutations(range(self.rank)))[: self.number(1, self.rank)])

    def layer(self, text):
        self.layers.append(text)
        return f"m.layer{len(self.layers) - 1}"

    def constant(self, shape):
        return self.layer(f"nn.Parameter(torch.randn({tuple(shape)}))")

    def partner(self):
        """A value or a constant that broadcasts against the operand."""
        pairs = {name: zip(y.shape[::-1], self.shape[::-1], strict=False) for name, y in self.values.items()}
        fitting = [name for name, sizes in pairs.items() if all(a == b or 1 in (a, b) for a, b in sizes)]
        if self.number(0, 3):
            return self.pick(*reversed(fitting))
        return self.constant([self.pick(size, 1) for size in self.shape[self.number(0, self.rank) :]])


MAKERS = {}  # for each, the ranks that it takes


def op(ranks=range(1, 7)):
    return lambda maker: MAKERS.setdefault(maker, ranks) and maker


_SPATIAL = range(3, 6)


def _channels(s):
    groups = s.pick(*(count for count in range(1, s.shape[1] + 1) if s.shape[1] % count == 0))
    return f"{s.shape[1]}, {groups * s.number(1, max(9 // groups, 2))}", groups


@op(_SPATIAL)
def conv(s):
    count, (channels, groups) = s.rank - 2, _channels(s)
    stride = s.pick(1, s.numbers(count, 1, 3))
    padding = s.pick("'same'", s.numbers(count, 0, 2)) if stride == 1 else s.numbers(count, 0, 2)
    geometry = f"{s.numbers(count, 1, 3)}, {stride}, {padding}, {s.pick(1, s.numbers(count, 1, 2))}"
    mode = s.pick("zeros", "zeros", "reflect", "replicate", "circular")
    return f"{s.layer(f'nn.Conv{count}d({channels}, {geometry}, {groups}, {s.flag()}, {mode!r})')}({s})"


@op(_SPATIAL)
def transposed_conv(s):
    count, (channels, groups) = s.rank - 2, _channels(s)
    stride = s.numbers(count, 1, 3)
    geometry = f"{s.numbers(count, 1, 4)}, {stride}, {s.numbers(count, 0, 2)}, {[s.number(0, n - 1) for n in stride]}"
    return (
        f"{s.layer(f'nn.ConvTranspose{count}d({channels}, {geometry}, {groups}, {s.flag()}, {s.number(1, 2)})')}({s})"
    )


@op()
def linear(s):
    return f"{s.layer(f'nn.Linear({s.shape[-1]}, {s.number(1, 20)}, {s.flag()})')}({s})"


@op(range(2, 6))
def batch_norm(s):
    return f"{s.layer(f'nn.BatchNorm{max(s.rank - 2, 1)}d({s.shape[1]}, {s.pick(1e-5, 0.1)}, affine={s.flag()})')}({s})"


def _window(s):
    kernel = s.numbers(s.rank - 2, 1, 4)
    return f"{kernel}, {s.numbers(len(kernel), 1, 3)}, {tuple(s.number(0, size // 2) for size in kernel)}"


@op(_SPATIAL)
def max_pool(s):
    return f"F.max_pool{s.rank - 2}d({s}, {_window(s)}, {s.pick(1, 1, 2)}, {s.flag()})"


@op(_SPATIAL)
def avg_pool(s):
    divisor = s.pick("", "", ", 3") if s.rank > 3 else ""
    return f"F.avg_pool{s.rank - 2}d({s}, {_window(s)}, {s.flag()}, {s.flag()}{divisor})"


@op(_SPATIAL)
def adaptive_pool(s):
    return f"F.adaptive_{s.pick('avg', 'max')}_pool{s.rank - 2}d({s}, {s.numbers(s.rank - 2, 1, 5)})"


@op(_SPATIAL)
def resize(s):
    count = s.rank - 2
    mode = s.pick("nearest", "nearest-exact", "area", *[["linear"], ["bilinear", "bicubic"], ["trilinear"]][count - 1])
    factors = tuple(s.pick(2, 1, 0.5, 1.1, 1.7, 3) for _ in range(count))
    sizes = s.numbers(count, 1, 12)
    size = s.pick(f"{sizes}", f"scale_factor={factors}, recompute_scale_factor={s.flag()}")
    antialias = count == 2 and min(s.shape[-1], sizes[-1]) > 3 and s.flag()  # eager's is wrong at a width of 1
    smooth = f", align_corners={s.flag()}, antialias={antialias}" if mode[-2:] in ("ar", "ic") else ""
    return f"F.interpolate({s}, {size}, mode={mode!r}{smooth})"


@op(range(7))
def arithmetic(s):
    y, alpha = s.partner(), s.pick(1, 0.5, -2)
    return s.pick(
        *(f"torch.{name}({s}, {y}, alpha={alpha})" for name in ("add", "sub", "rsub")),
        *(f"{s} * {y}", f"{s} / ({y}.abs() + 1)", f"torch.maximum({s}, {y})", f"torch.minimum({y}, {s})"),
        *(f"torch.addcmul({s}, {s}, {y}, value={alpha})", f"torch.lerp({s}, {y}, 0.25)"),
    )


@op(range(7))
def scalar(s):
    c = s.pick(2, 0.3, -1.5, 10, 0)
    return s.pick(f"{s} + {c}", f"{c} - {s}", f"{s} * {c}", f"{s} / {c or 7}", f"-{s}", f"torch.sub({s}, {c}, alpha=3)")


@op(range(7))
def clamp(s):
    low, high = s.pick(0.1, -0.5, 0, None), s.pick(0.7, 6, -0.2)
    return s.pick(f"{s}.relu()", f"F.relu6({s})", f"{s}.clamp({low}, {high})", f"F.hardtanh({s}, -0.3, 1.2)")


@op(range(7))
def curve(s):
    names = ("sigmoid", "tanh", "silu", "gelu", "mish", "hardsigmoid", "hardswish", "selu", "softsign", "logsigmoid")
    return s.pick(
        *(f"F.{name}({s})" for name in names),
        *(f"F.leaky_relu({s}, -0.3)", f"F.elu({s}, 0.5)", f"F.softplus({s}, 2, 3)", f"F.gelu({s}, approximate='tanh')"),
        *(f"{s} * ({s} + 3).clamp(0, 6) / 6", f"{s} ** 2", f"({s}.abs() + 0.5).rsqrt()", f"{s}.sin()"),
    )


@op(range(2, 7))
def prelu(s):
    return f"F.prelu({s}, {s.constant([s.pick(s.shape[1], 1)])})"


@op(range(7))
def choose(s):
    test = f"({s} {s.pick('>', '<=', '<', '>=')} {s.pick(0.137, -0.291, s.partner())})"
    test = s.pick(test, f"(~{test})", f"({test} {s.pick('&', '|', '^')} ({s} < 0.613))")
    return s.pick(
        f"torch.where({test}, {s}, {s.partner()})", f"{s} * {test}", f"({s} * {test}.float()).masked_fill({test}, 1.5)"
    )


@op()
def reduce(s):
    return s.pick(
        f"{s}.{s.pick('mean', 'sum', 'amax', 'amin')}({s.axes()}, {s.flag()})",
        f"{s}.max({s.axis()}, {s.flag()}).values",
        f"{s}.var({s.axes()}, correction=0, keepdim={s.flag()})",
        f"{s} + {s}.{s.pick('argmax', 'argmin')}({s.axis()}, True)",
    )


@op()
def normalise(s):
    sizes = s.shape[-s.number(1, min(s.rank, 2)) :]
    kind = s.pick("softmax", "log_softmax", "normalize", "LayerNorm", "RMSNorm", *["GroupNorm"] * (s.rank > 2))
    if kind.islower():
        return f"F.{kind}({s}, dim={s.axis()})"
    arguments = f"{s.pick(1, s.shape[1])}, {s.shape[1]}" if kind == "GroupNorm" else sizes
    return f"{s.layer(f'nn.{kind}({arguments}, 1e-3)')}({s})"


@op(range(2, 5))
def product(s):
    y = s.partner()
    return s.pick(
        f"{s} @ {y}.expand_as({s}).mT",
        f"{s} @ {s.constant((s.shape[-1], *s.numbers(s.number(0, 1), 1, 6)))}",
        f"{s.constant((s.number(1, 6), s.shape[-2]))} @ {s}",
        f"F.scaled_dot_product_attention({s}, {y}.expand_as({s}), {s}, is_causal={s.flag()})",
    )


@op()
def embedding(s):
    return f"{s.layer(f'nn.Embedding({s.shape[-1]}, {s.number(1, 6)})')}({s}.argmax(-1))"


@op()
def join(s):
    axis = s.axis() % s.rank
    rest = lambda y: (y.ndim, y.shape[:axis], y.shape[axis + 1 :])  # noqa: E731
    fitting = [name for name, y in reversed(s.values.items()) if rest(y) == rest(s.x)]
    parts = ", ".join([s.name, *(s.pick(*fitting) for _ in range(s.number(1, 2)))])
    return s.pick(f"torch.cat([{parts}], {axis})", f"torch.stack([{s}, {s.partner()}.expand_as({s})], {s.axis()})")


def _index(s):
    def one(size):
        start = s.number(-size, size - 1)
        return s.pick(":", f"{start}:", f"{start}::{s.number(2, 3)}", f":{s.number(1, size)}", f"{start}")

    return ", ".join(map(one, s.shape))


@op()
def take(s):
    axis = s.axis()
    size = s.shape[axis]
    return s.pick(
        f"{s}[{_index(s)}]",
        f"{s}.split({s.number(1, size)}, {axis})[{s.pick(0, -1)}]",
        f"{s}[{':, ' * (axis % s.rank)}{list(s.numbers(s.number(1, 4), -size, size - 1))}]",
        f"{s}.flip({s.axes()})",
        f"{s}.roll({s.number(-3, 3)}, {axis})",
        f"{s}.repeat({s.numbers(s.rank, 1, 2)})",
    )


@op()
def pad(s):
    mode = s.pick("constant", "constant", "reflect", "replicate", "circular") if s.rank in _SPATIAL else "constant"
    if mode == "constant":
        return f"F.pad({s}, {s.numbers(2 * s.number(1, s.rank), -1, 2)}, value={s.pick(0, 0.7, -3)})"
    widths = s.numbers(2 * (s.rank - 2), -1, 2)
    if mode == "circular":  # eager is undefined where it has to wrap round more than a crop left
        widths = tuple(max(width, 0) for width in widths)
    return f"F.pad({s}, {widths}, {mode!r})"


@op(range(7))
def reshape(s):
    sizes, rest = [], s.x.numel()
    for _ in range(s.number(0, 3)):
        sizes.append(s.pick(*(size for size in range(min(rest, 12), 0, -1) if rest % size == 0)))
        rest //= sizes[-1]
    return s.pick(
        f"{s}.reshape({(*sizes, -1)})",
        f"{s}.permute({tuple(s.draw(st.permutations(range(s.rank))))})",
        f"{s}.unsqueeze({s.number(0, s.rank)}).expand({(s.number(1, 2), *[-1] * (s.rank + 1))})",
        f"{s}.flatten({s.number(0, max(s.rank - 1, 0))})",
        f"{s}.squeeze().contiguous()",
    )


@op([4])
def shuffle(s):
    factor = s.number(2, 3)
    return f"F.{s.pick('channel_shuffle', 'pixel_shuffle', 'pixel_unshuffle')}({s}, {factor})"


@op()
def write(s):
    part = f"{s}[{_index(s)}]"
    return s.pick(f"{s}.relu_()", f"{part}.mul_(-2)", f"{part}.fill_(0.5)", f"{s}.add_({s.partner()} * 0.5)")


@op()
def on_host(s):
    return s.pick(f"{s}.cummax({s.axis()}).values", f"{s}.logcumsumexp({s.axis()})")


@op()
def along_axis(s):
    return s.pick(f"{s}.cumsum({s.axis()})", f"{s}.sort({s.axis()}).values")


def rescale(s):
    """Not among MAKERS. It makes a tensor, its channels or a part of it up to a thousand times larger or smaller."""
    factor, choices = s.pick(1e-3, 1e-2, 1e2, 1e3), []
    if s.rank:
        axis = s.axis() % s.rank
        sizes = (-1, *[1] * (s.rank - axis - 1))
        ends = s.pick((-3, 3), (3, 0), (0, -3))
        choices += [f"{s} * torch.logspace({ends[0]}, {ends[1]}, {s.shape[axis]}).view({sizes})"]
        choices += [f"torch.cat([{s} * {factor}, {s}.{s.pick('sigmoid', 'neg', 'relu')}()], {axis})"]
    return s.pick(f"{s} * {factor}", f"{s} + {s.partner()} * {factor}", f"{s} + {factor}", *choices)


def _input(draw):
    rank = draw(st.sampled_from([4, 4, 4, 3, 3, 2, 5, 1]))
    shape = tuple(draw(st.integers(1, (3, 9, 9, 8, 4)[axis] if rank > 2 else 12)) for axis in range(rank))
    layout = draw(st.sampled_from(["", "", ".movedim(0, -1).contiguous().movedim(-1, 0)"]))
    return f"torch.randn({shape}).{draw(st.sampled_from(['mul(1)', 'abs()', 'sub(2)', 'mul(5)']))}{layout}"


@st.composite
def recipes(draw, makers=tuple(MAKERS), most_ops=7):
    """Each op is tried in eager as it is drawn, and left out if eager refuses its arguments."""
    inputs = [_input(draw)]
    inputs += inputs * draw(st.integers(0, 1))
    values = {f"v{number}": eval(text, new_scope()) for number, text in enumerate(inputs)}
    holder, layers, lines, count = nn.Module(), [], [], draw(st.integers(1, most_ops))
    for _ in range(3 * count):
        name = list(values)[-1 - min(draw(st.sampled_from([0, 0, 0, 0, 1, 2, 3])), len(values) - 1)]
        fitting = [maker for maker in makers if values[name].ndim in MAKERS.get(maker, range(7))]
        if len(lines) == count or not fitting:
            break
        weights = [maker for maker in fitting if maker in (conv, batch_norm, clamp, arithmetic)]  # these fuse
        drawn = layers.copy()
        text = draw(st.sampled_from(fitting + weights))(_Step(draw, name, values, drawn))
        try:
            for number, layer in list(enumerate(drawn))[len(layers) :]:
                vars(holder)[f"layer{number}"] = made = eval(layer, new_scope())
                made.eval() if isinstance(made, nn.Module) else None
            with torch.no_grad():
                y = eval(text, new_scope(m=holder, **values))
        except (RuntimeError, ValueError, IndexError):
            continue
        if 0 < y.numel() <= MOST_ELEMENTS and y.ndim <= 6 and math.isfinite(y.sum()):
            layers = [
                layer if f"m.layer{number}" in "".join([*lines, text]) else "None" for number, layer in enumerate(drawn)
            ]
            lines.append(f"v{len(values)} = {text}")
            values[f"v{len(values)}"] = y
    outputs = [list(values)[-1], *draw(st.lists(st.sampled_from(list(values)), max_size=2))]
    return Recipe(draw(st.integers(0, 999)), tuple(inputs), tuple(layers), tuple(lines), tuple(outputs))
