"""What the algorithms that run attention themselves know of a layer, and plain attention over its KV."""

from dataclasses import dataclass

import torch
from torch.nn.functional import scaled_dot_product_attention

from ucm.attention.rope import Rope

_CPU_RUN_QUERIES, _GPU_RUN_QUERIES = 64, 2048


@dataclass(frozen=True)
class LayerTraits:
    kv_heads: int
    query_heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype
    window_tokens: int | None = None
    rope: Rope | None = None  # None if the model tells positions in another way
    output_weight: torch.Tensor | None = None  # [hidden, query_heads * value_dim]
    is_chunked: bool = False  # the window does not slide, but starts anew at each multiple of its length
    sink_logits: torch.Tensor | None = None  # [query_heads]: each joins its head's softmax, and has no value

    @property
    def width(self) -> int:
        return self.key_dim + self.value_dim

    @property
    def token_bytes(self) -> int:
        return self.kv_heads * self.width * self.dtype.itemsize

    def turn_keys(self, rows: torch.Tensor, positions: int) -> None:
        """In place, as if these rows had been computed so many positions later."""
        assert self.rope is not None
        if positions:
            keys = rows[..., : self.key_dim]
            keys.copy_(self.rope.rotate(keys, torch.full([1], positions, device=rows.device)))


def attend(queries: torch.Tensor, rows: torch.Tensor, scale: float, mask: torch.Tensor | None = None) -> torch.Tensor:
    """[query_heads, queries, key_dim] over [kv_heads, tokens, key_dim + value_dim]. `mask` is [queries, tokens]."""
    (query_heads, count, key_dim), heads = queries.shape, len(rows)
    rows = rows.to(queries.dtype)
    keys, values = rows[..., :key_dim], rows[..., key_dim:]
    if mask is None:  # a group's heads pass for queries of one head, so its KV is read once
        grouped = queries.reshape(1, heads, -1, key_dim)
        output = scaled_dot_product_attention(grouped, keys[None], values[None], scale=scale)
    else:  # not enable_gqa: with a mask, that takes a GPU's slowest kernel
        keys, values = (each[:, None].expand(-1, query_heads // heads, -1, -1) for each in (keys, values))
        output = scaled_dot_product_attention(torch.unflatten(queries, 0, (heads, -1)), keys, values, mask, scale=scale)
    return output.reshape(query_heads, count, -1)


def attend_causally(queries: torch.Tensor, rows: torch.Tensor, scale: float, window_tokens: int | None) -> torch.Tensor:
    """The queries are those of the last rows."""
    count = queries.shape[1]
    if window_tokens:
        rows = rows[:, -(window_tokens + count - 1) :]
    if count == 1:
        return attend(queries, rows, scale)
    positions = torch.arange(rows.shape[1] - count, rows.shape[1], device=rows.device)
    return attend(queries, rows, scale, visible(positions, rows.shape[1], window_tokens))


def attend_at(
    queries: torch.Tensor, positions: torch.Tensor, rows: torch.Tensor, scale: float, window_tokens: int | None
) -> torch.Tensor:
    """Causal, for queries at any rising positions. They go in runs, so that each reads no further than it must."""
    step, outputs = _CPU_RUN_QUERIES if rows.is_cpu else _GPU_RUN_QUERIES, []
    for start in range(0, len(positions), step):
        own = positions[start : start + step]
        end = int(own[-1]) + 1
        outputs.append(attend(queries[:, start : start + step], rows[:, :end], scale, visible(own, end, window_tokens)))
    return torch.cat(outputs, 1)


def visible(positions: torch.Tensor, tokens: int, window_tokens: int | None) -> torch.Tensor:
    """Which of the first `tokens` the queries at these positions see: [queries, tokens]."""
    keys, queries = torch.arange(tokens, device=positions.device), positions[:, None]
    return (keys <= queries) & (keys > queries - window_tokens) if window_tokens else keys <= queries


def are_close(one: torch.Tensor, other: torch.Tensor, least_tolerance: float = 1e-3) -> bool:
    """Up to rounding, which differs with the shape of a batch."""
    tolerance = max(least_tolerance, 16 * torch.finfo(one.dtype).eps)
    return bool((one.float() - other.float()).norm() <= tolerance * other.float().norm())


def fitting_rope(tables: list[torch.Tensor], first: torch.Tensor, later: torch.Tensor, position: int) -> Rope | None:
    """The one that turns a lone token's `first` keys into those at `position`, among these frequencies and none."""
    width, turn = first.shape[-1], torch.tensor([position], device=first.device)
    tables = [torch.zeros(0, device=first.device), *tables]
    choices = [Rope(each, width, pairing) for each in tables if 2 * len(each) <= width for pairing in (False, True)]
    nearest = min(choices, key=lambda rope: float((rope.rotate(first, turn) - later).norm()))
    return nearest if are_close(nearest.rotate(first, turn).to(later.dtype), later) else None
