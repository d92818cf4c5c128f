"""Where a rank's part of a weight lies in the whole, for the kinds of layer that vLLM and SGLang have in common."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ucm.base.errors import UnsupportedModelError

_SCALED_BLOCK = 128  # rows and columns that share a scale in FP8 checkpoints
_MOST_FUSED = 3  # matrices in one layer, each of which may have one scale


class Share(NamedTuple):
    """One of `ranks` equal parts."""

    length: int
    rank: int = 0
    ranks: int = 1


class Span(NamedTuple):
    start: int
    whole_start: int
    length: int


class Cut(NamedTuple):
    """Along one axis. What no span covers is padding."""

    whole_length: int
    spans: tuple[Span, ...]

    @classmethod
    def of(cls, *shares: Share) -> "Cut":
        """Of matrices that are fused, such as Q, K and V."""
        spans, start, whole_start = [], 0, 0
        for share in shares:
            spans.append(Span(start, whole_start + share.rank * share.length, share.length))
            start, whole_start = start + share.length, whole_start + share.ranks * share.length
        return cls(whole_start, tuple(spans))

    @property
    def length(self) -> int:
        return sum(span.length for span in self.spans)

    def in_blocks(self, size: int) -> "Cut | None":
        """None if it goes through a block."""
        if any(span.start % size or span.whole_start % size for span in self.spans):
            return None
        spans = (Span(start // size, whole // size, -(-length // size)) for start, whole, length in self.spans)
        return Cut(-(-self.whole_length // size), tuple(spans))


Placed = tuple[torch.Tensor, tuple[Cut, ...]]  # with a cut for each axis


def uncut(lengths: Iterable[int]) -> tuple[Cut, ...]:
    return tuple(Cut.of(Share(length)) for length in lengths)


def of_columns(layer: Any, rank: int, ranks: int) -> Iterator[Placed]:
    """A layer whose outputs are spread."""
    rows = Cut.of(*(Share(length, rank, ranks) for length in layer.output_partition_sizes))
    return _of_matrices(layer, "", (), rows, Cut.of(Share(layer.input_size)))


def of_qkv(layer: Any, rank: int, ranks: int, kv_rank: int) -> Iterator[Placed]:
    """Where there are more ranks than KV heads, neighbours hold the same head."""
    queries, *sides = layer.output_partition_sizes
    kv_place = kv_rank // layer.num_kv_head_replicas, layer.total_num_kv_heads // layer.num_kv_heads
    rows = Cut.of(Share(queries, rank, ranks), *(Share(length, *kv_place) for length in sides))
    return _of_matrices(layer, "", (), rows, Cut.of(Share(layer.input_size)))


def of_rows(layer: Any, rank: int, ranks: int) -> Iterator[Placed]:
    """A layer whose inputs are spread."""
    columns = Cut.of(Share(layer.input_size_per_partition, rank, ranks))
    return _of_matrices(layer, "", (), Cut.of(Share(layer.output_size)), columns)


def of_experts(layer: Any, experts: Cut, inner: Share, is_gated: bool) -> Iterator[Placed]:
    hidden = Cut.of(Share(layer.hidden_size))
    yield from _of_matrices(layer, "w13_", (experts,), Cut.of(*[inner] * (1 + is_gated)), hidden)
    yield from _of_matrices(layer, "w2_", (experts,), hidden, Cut.of(inner))


def of_vocabulary(layer: Any) -> Iterator[Placed]:
    """How much padding there is may depend on the number of ranks."""
    own = layer.shard_indices
    first = Span(0, own.org_vocab_start_index, own.num_org_elements)
    added = Span(own.num_org_elements_padded, own.added_vocab_start_index, own.num_added_elements)
    rows = Cut(layer.num_embeddings, (first, added))
    for name, tensor in _own_tensors(layer, ""):
        if tensor.shape[:1] == (layer.num_embeddings_per_partition,):
            yield tensor, (rows, *uncut(tensor.shape[1:]))
        elif tensor.numel() > 1:
            raise _unknown_form(layer, name, tensor)


def check_loader(layer: Any, kind: type[Any]) -> None:
    """A subclass with a loader of its own may deal its weights out in any way."""
    for name in ("weight_loader", "weight_loader_v2"):
        if getattr(type(layer), name, None) is not getattr(kind, name, None):
            raise UnsupportedModelError(f"UCM does not know how {type(layer).__name__} is split among ranks")


def _of_matrices(layer: Any, prefix: str, stack: tuple[Cut, ...], rows: Cut, columns: Cut) -> Iterator[Placed]:
    """A weight, its bias and its scales, which are told apart by their shapes."""
    (one,) = uncut([1])
    forms: list[tuple[Cut, ...]] = [(rows, columns), (columns, rows)]
    if (row_blocks := rows.in_blocks(_SCALED_BLOCK)) and (column_blocks := columns.in_blocks(_SCALED_BLOCK)):
        forms.append((row_blocks, column_blocks))
    forms += [(rows,), (rows, one), (one, rows), (), *(uncut([count + 1]) for count in range(_MOST_FUSED))]
    for name, tensor in _own_tensors(layer, prefix):
        fitting = [stack + form for form in forms if tensor.shape == tuple(cut.length for cut in stack + form)]
        if getattr(tensor, "is_shuffled", False):  # as ROCm's kernels mark theirs
            raise _unknown_form(layer, name, tensor)
        if len(fitting) > 1 and tensor.ndim > 1 and tensor.stride(-2) < tensor.stride(-1):
            yield tensor, fitting[1]  # a square one that FP8 kernels have transposed
        elif fitting:
            yield tensor, fitting[0]
        elif tensor.numel() > 1:
            raise _unknown_form(layer, name, tensor)


def _own_tensors(layer: Any, prefix: str) -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in layer.state_dict(keep_vars=True).items():
        if name.startswith(prefix) and "." not in name and isinstance(value, torch.Tensor):
            yield name, value


def _unknown_form(layer: Any, name: str, tensor: torch.Tensor) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{type(layer).__name__}.{name} is packed, padded or shuffled, in the shape {list(tensor.shape)}, "
        "so UCM cannot find its rows and columns"
    )
