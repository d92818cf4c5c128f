"""The memory of one sequence on each rank of an engine, and how many such sequences fit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from ucm.base.errors import InvalidArgumentError
from ucm.planner.models.shape import Attention, Layer, ModelShape, element_bytes


@dataclass(frozen=True)
class Serving:
    kv_dtype: str = "bf16"
    compression: Fraction = Fraction(0)  # the fraction removed
    block_tokens: int = 16
    tp: int = 1
    pp: int = 1

    def kept_tokens(self, tokens: int) -> int:
        """Compression keeps at least one."""
        return max(min(tokens, 1), int(tokens * (1 - self.compression)))


@dataclass(frozen=True)
class Footprint:
    """Of one sequence on one rank. None stands for a part of unknown size."""

    layers: int
    kv_bytes: int
    paged_bytes: int
    stored_bytes: int
    state_bytes: int | None
    indexer_bytes: int | None

    @property
    def memory_bytes(self) -> int:
        return self.paged_bytes + (self.state_bytes or 0) + (self.indexer_bytes or 0)


def stage_footprints(model: ModelShape, tokens: int, serving: Serving) -> list[Footprint]:
    """One for each stage of the pipeline. All tensor-parallel ranks of a stage hold the same amount."""
    depth, stages = len(model.layers), serving.pp
    if stages > depth:
        raise InvalidArgumentError(f"{depth} layers cannot be split over pp={stages}")
    return [
        _footprint(model.layers[stage * depth // stages : (stage + 1) * depth // stages], tokens, serving)
        for stage in range(stages)
    ]


def sequences_that_fit(stages: Sequence[Footprint], weight_bytes: int, usable_bytes: int, tp: int) -> int:
    """The fullest rank decides. The weights are spread evenly over layers and ranks."""
    depth = sum(stage.layers for stage in stages)
    rooms = [(usable_bytes - weight_bytes * stage.layers // (depth * tp), stage.memory_bytes) for stage in stages]
    return max(0, min(room // max(1, needed) for room, needed in rooms))


def _sum_known(sizes: Iterable[int | None]) -> int | None:
    listed = list(sizes)
    return None if None in listed else sum(size or 0 for size in listed)


def _footprint(layers: Sequence[Layer], tokens: int, serving: Serving) -> Footprint:
    live = paged = stored = 0
    for layer in layers:
        for attention in layer.attentions:
            elements = layer.caches * attention.elements_per_token(serving.tp)
            kept = tokens if attention.window else serving.kept_tokens(tokens)
            live += elements * attention.held_entries(kept)
            paged += elements * _blocks(attention, kept, serving.block_tokens) * serving.block_tokens
            stored += elements * (kept // attention.pool_tokens)
    state_bytes = _sum_known(layer.state_bytes for layer in layers)
    index_elements = _sum_known(_index_elements(layer, tokens) for layer in layers)
    return Footprint(
        layers=len(layers),
        kv_bytes=element_bytes(live, serving.kv_dtype),
        paged_bytes=element_bytes(paged, serving.kv_dtype),
        stored_bytes=element_bytes(stored, serving.kv_dtype),
        state_bytes=state_bytes and -(-state_bytes // serving.tp),
        indexer_bytes=index_elements and element_bytes(index_elements, serving.kv_dtype),
    )


def _index_elements(layer: Layer, tokens: int) -> int | None:
    entries = layer.pooled.held_entries(tokens) if layer.pooled else tokens
    return layer.index_elements and layer.index_elements * entries


def _blocks(attention: Attention, tokens: int, block_tokens: int) -> int:
    held = attention.held_entries(tokens)
    first = tokens - held if attention.kind == "sliding" else 0  # a sliding window may start within a block
    return -(-(first + held) // block_tokens) - first // block_tokens
