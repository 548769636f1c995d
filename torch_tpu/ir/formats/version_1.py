"""All that a program file of version 1 can say. Never add to it: a file that says more is of a later version."""

from torch_tpu.ir import ops
from torch_tpu.ir.tensors import DType

_OP = "name source inputs outputs epilogue"
_WINDOWED = f"{_OP} kernel stride dilation padding"

# Classes by their names in a file: an op by its kind.
_FIELDS = {
    **dict.fromkeys(("weighted_sum", "mul", "select", "convert", "reshape", "gather"), _OP),
    "div": f"{_OP} lshift",
    "pairwise": f"{_OP} function",
    "formula": f"{_OP} steps",
    "lookup": f"{_OP} table",
    "strided": f"{_OP} order starts steps",
    "concat": f"{_OP} axis",
    "matmul": f"{_OP} transposed",
    "reduce": f"{_OP} mode axes",
    "softmax": f"{_OP} exp_multiplier exp_rshift exp_limit",
    "norm": f"{_OP} centre eps int_eps",
    "conv": f"{_WINDOWED} weight groups",
    "pool": f"{_WINDOWED} mode",
    "resample": f"{_OP} axis indices weights",
    "scan": f"{_OP} body carries reverse",
    "step": "function args value",
    "affine": "scale shift clamp",
    "requant": "multiplier offset rshift rounding clamp",
    "tensor": "name shape type data",
    "tensortype": "dtype scale zero_point qmin qmax",
    "port": "name tensor shape order dtype",
    "graph": "inputs ops outputs",
    "target": "name memories lanes macs_per_cycle command_cycles rounding precisions",
    "memory": "name size bytes_per_cycle",
    "constant": "offset nbytes content",
    "placement": "name memory offset nbytes first last strides",
    "layergroup": "ops slices first last",
    "stats": "macs cycles roofline_cycles ddr_bytes weight_bytes arena_bytes arena_lower_bound local_peak_bytes "
    "groups commands",
    "executable": "ops constants constant_bytes memory_bytes input_addresses output_addresses placements groups stats",
}

# The values of the fields that hold words from a fixed list.
_WORDS = {
    ("pairwise", "function"): "max min eq ne lt le",
    ("reduce", "mode"): "sum max min argmax argmin",
    ("pool", "mode"): "sum max",
    ("step", "function"): "const abs floor round sqrt exp log sin cos tanh erf sigmoid softplus add sub mul div pow "
    "max min eq lt le select",
    ("tensortype", "dtype"): "bool u8 i4 i8 i16 i32 i64 f16 bf16 f32",
    ("requant", "rounding"): "half_up half_away half_even double",
    ("target", "rounding"): "half_up half_away half_even double",
    ("target", "precisions"): "int8 int16 w4a8 bf16 f16 f32",
}

FIELDS = {tag: frozenset(names.split()) for tag, names in _FIELDS.items()}
WORDS = {field: frozenset(words.split()) for field, words in _WORDS.items()}


def can_say(value: object, tag: str, row: dict[str, object]) -> bool:
    """Whether version 1 has the value's class, and the fields and words of its row."""
    if tag not in FIELDS or not row.keys() <= FIELDS[tag] or (isinstance(value, ops.Op) and _is_too_wide(value)):
        return False
    chosen = ((WORDS[tag, name], value) for name, value in row.items() if (tag, name) in WORDS)
    return all(words.issuperset(value if isinstance(value, list) else [value]) for words, value in chosen)


def _is_too_wide(op: ops.Op) -> bool:
    """Whether the op has operands that the rules of version 1 forbid."""
    if isinstance(op, ops.Norm):
        return op.inputs[0].type.magnitude > op.limit
    storages = {x.dtype for x in (*op.inputs, *op.outputs)}
    return (isinstance(op, ops.Lookup) and DType.I32 in storages) or (
        isinstance(op, ops.Convert) and DType.I64 in storages
    )
