"""Matrix products and attention."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tpu.importers.onnx.graph import DTYPES
from torch_tpu.importers.onnx.ops.movement import as_list
from torch_tpu.importers.onnx.registry import op


@op("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return torch.matmul(a, b)


@op(":Linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is None or bias.shape == weight.shape[:1]:
        return F.linear(x, weight, bias)
    if 0 < bias.dim() <= x.dim() and bias.numel() == bias.shape[-1] == weight.shape[0]:
        return F.linear(x, weight, bias.reshape(-1))
    return F.linear(x, weight) + bias


@op("Gemm")
def gemm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    x, weight = x.mT if transA and x.dim() > 1 else x, weight if transB else weight.t()
    if bias is not None and beta != 1:
        bias = bias * beta if beta != 0 else None
    if alpha == 1 and (bias is None or bias.dtype == x.dtype):
        return linear(x, weight, bias)
    result = F.linear(x, weight) * alpha
    return (result if bias is None else result + bias).to(x.dtype)


@op("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation.replace(" ", ""), *operands).to(operands[0].dtype)


@op("Det")
def determinant(x: Tensor) -> Tensor:
    return torch.linalg.det(x.float() if x.dtype.itemsize < 4 else x).to(x.dtype)


@op("EyeLike")
def eye_like(x: Tensor, *, k: int = 0, to: int = 0) -> Tensor:
    return torch.ones_like(x, dtype=torch.bool).triu(k).tril(k).to(DTYPES[to] if to else x.dtype)


def _factor(a: Tensor, first: Any, second: Any) -> float | None:
    """The product of two scalings, if they are plain numbers. In float16, scaling first keeps the sums in range."""
    numbers = [as_list(part) for part in (first, second)]
    if a.dtype != torch.float32 or any(len(part) != 1 or isinstance(part[0], Tensor | list) for part in numbers):
        return None
    return numbers[0][0] * numbers[1][0]


@op(":ScaledMatMul", numbers=("first", "second"))
def scaled_matmul(a: Tensor, b: Tensor, first: Any, second: Any) -> Tensor:
    factor = _factor(a, first, second)
    if factor is None or min(a.dim(), b.dim()) == 0:
        first, second = (torch.as_tensor(part, dtype=a.dtype, device=a.device) for part in (first, second))
        return (a * first) @ (b * second)
    return (a @ b) * factor


@op(":GuardedAttention", numbers=("first", "second"))
def guarded_attention(
    query: Tensor, keys: Tensor, first: Any, second: Any, value: Tensor, mask: Tensor | None = None
) -> Tensor:
    """`keys` come transposed, and `mask` is added to the scores."""
    factor = _factor(query, first, second)
    if factor is not None and _suits_whole_op(query, keys, value, mask):
        return F.scaled_dot_product_attention(query, keys.transpose(-1, -2), value, mask, scale=factor)
    scores = scaled_matmul(query, keys, first, second)
    weights = F.softmax(scores if mask is None else scores + mask, -1)
    return torch.where(weights.isnan(), 0.0, weights) @ value


def _suits_whole_op(query: Tensor, keys: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """torch's op does not let the mask widen the scores."""
    if query.dim() < 2 or any(x.dim() != query.dim() or x.shape[:-2] != query.shape[:-2] for x in (keys, value)):
        return False
    scores = [*query.shape[:-1], keys.shape[-1]]
    return mask is None or (
        2 <= mask.dim() <= len(scores)
        and all(size == 1 or size == scores[~i] for i, size in enumerate(mask.shape[::-1]))
    )


def _split_heads(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(2, (heads, -1)).transpose(1, 2) if x.dim() == 3 else x


@op("Attention", max_outputs=4)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    wanted: int,
) -> Any:
    """With any `softmax_precision`, the softmax of a narrow type is taken in float32."""
    is_packed = query.dim() == 3
    query, key, value = (
        _split_heads(query, q_num_heads),
        _split_heads(key, kv_num_heads),
        _split_heads(value, kv_num_heads),
    )
    if past_key is not None and past_value is not None:
        key, value = torch.cat([past_key, key], 2), torch.cat([past_value, value], 2)
    present = key, value
    if key.shape[1] != query.shape[1]:
        key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in present)
    first = past_key.shape[2] if past_key is not None else 0
    window = left_window_size, 0 if is_causal else right_window_size
    mask = _attention_mask(mask, query, key.shape[2], first, lengths, window)
    scores = None
    if softcap > 0 or wanted == 4 or (query.dtype == torch.float16 and not softmax_precision):
        stages = _attention_stages(query, key, mask, scale, softcap, bool(softmax_precision))
        result, scores = stages[3] @ value, stages[qk_matmul_output_mode]
    else:
        result = F.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    return result.transpose(1, 2).flatten(2) if is_packed else result, *present, scores


def _attention_mask(
    mask: Tensor | None, query: Tensor, keys: int, first: Any, lengths: Tensor | None, window: tuple[int, int]
) -> Tensor | None:
    """The given mask, with the keys outside each query's window or past the valid length hidden too."""
    hidden = False if mask is None or mask.dtype == torch.bool else -math.inf
    if mask is not None and mask.shape[-1] < keys:
        mask = F.pad(mask, (0, keys - mask.shape[-1]), value=hidden)
    if mask is not None and mask.dim() < 2:
        mask = mask.reshape(1, -1)
    conditions, queries = [], query.shape[2]
    rows, columns = (torch.arange(count, device=query.device) for count in (queries, keys))
    if lengths is not None:
        first = lengths.view(-1, 1, 1, 1) - queries
        conditions.append(columns < lengths.view(-1, 1, 1, 1))
    if window[0] >= 0:
        conditions.append(columns >= rows.unsqueeze(1) + first - window[0])
    if window[1] >= 0:
        conditions.append(columns <= rows.unsqueeze(1) + first + window[1])
    for allowed in conditions:
        mask = allowed if mask is None else torch.where(allowed, mask, hidden)
    return mask


def _softmax(scores: Tensor, widen: bool) -> Tensor:
    if widen or scores.dtype != torch.float16:
        return F.softmax(scores, -1)
    powers = torch.exp(scores - scores.amax(-1, keepdim=True))
    return powers / powers.sum(-1, keepdim=True)


def _attention_stages(
    query: Tensor, key: Tensor, mask: Tensor | None, scale: float | None, cap: float, widen: bool
) -> list[Tensor]:
    """The scores as they are at first, after the cap, after the mask, and after the softmax."""
    root = query.new_tensor(math.sqrt(query.shape[3] ** -0.5 if scale is None else scale))
    scores = (query * root) @ (key * root).transpose(2, 3)  # scaling first keeps float16 in range
    capped = torch.tanh(scores / cap) * cap if cap > 0 else scores
    if mask is None:
        return [scores, capped, capped, _softmax(capped, widen)]
    masked = torch.where(mask, capped, -math.inf) if mask.dtype == torch.bool else capped + mask
    visible = mask if mask.dtype == torch.bool else mask != -math.inf
    return [scores, capped, masked, torch.where(visible.any(-1, keepdim=True), _softmax(masked, widen), 0.0)]


@op("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _split_heads(x, num_heads)
    if positions is not None:
        cos, sin = F.embedding(positions, cos), F.embedding(positions, sin)
    cos, sin, width = cos.unsqueeze(1), sin.unsqueeze(1), rotary_embedding_dim or heads.shape[3]
    if interleaved:
        first, second = heads[..., 0:width:2], heads[..., 1:width:2]
    else:
        first, second = heads[..., : width // 2], heads[..., width // 2 : width]
    turned = [first * cos - second * sin, first * sin + second * cos]
    result = torch.stack(turned, 4).flatten(3) if interleaved else torch.cat(turned, 3)
    if width < heads.shape[3]:
        result = torch.cat([result, heads[..., width:]], 3)
    return result.transpose(1, 2).flatten(2) if x.dim() == 3 else result
