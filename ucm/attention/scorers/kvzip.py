"""KVzip: the model repeats the context, and what it looks at meanwhile stays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch.nn.functional import avg_pool1d

from ucm.attention.compressed.entries import Entries
from ucm.attention.compressed.layer import Layer
from ucm.attention.prompt_kv import Gather
from ucm.attention.scorers.base import Scorer

_QUERIES_AT_ONCE = 128
_CUE_TOKENS = 8
_CONSENSUS_SPANS = (3, 11)  # tokens: about a word, and about a clause


class Wording(NamedTuple):
    """Token ids. With none, the context is just fed again."""

    opening: tuple[int, ...] = ()  # what the chat template puts before a user's text. It is not repeated.
    repeat: tuple[int, ...] = ()
    go_on: tuple[int, ...] = ()  # the same for a later chunk, before the tokens that lead up to it
    closing: tuple[int, ...] = ()

    @property
    def most_tokens(self) -> int:
        """That a replay has beside its chunk."""
        return max(len(self.repeat), len(self.go_on) + _CUE_TOKENS) + len(self.closing)


@dataclass(frozen=True)
class KVzip(Scorer):
    sinks: int = 4
    chunk_tokens: int = 2048
    consensus: bool = False

    repeats: ClassVar[bool] = False
    compares_layers: ClassVar[bool] = True

    def replays(self, context: list[int], wording: Wording) -> Iterator[tuple[range, list[int]]]:
        """Each chunk's positions, and the tokens to feed for it."""
        first, size = len(wording.opening), max(1, self.chunk_tokens)
        first *= len(context) > first and tuple(context[:first]) == wording.opening
        for start in range(first, len(context), size):
            chunk = context[start : start + size]
            cue = [*wording.go_on, *context[max(0, start - _CUE_TOKENS) : start]] if start > first else wording.repeat
            yield range(start, start + len(chunk)), [*cue, *wording.closing, *chunk]

    def observe_replay(self, layer: Layer, entries: Entries, queries: torch.Tensor, chunk: range) -> None:
        """The softmax covers only the sinks, the chunk and the replay. Nothing has been evicted yet."""
        start, sinks = entries.end - queries.shape[2], min(self.sinks, chunk.start)
        places = torch.tensor([*range(sinks), *chunk, *range(start, entries.end)], device=queries.device)
        scores, stop = layer.notes.get("most", torch.zeros_like(layer.positions).float()).clone(), start
        for some in torch.split(queries, _QUERIES_AT_ONCE, 2):
            own = places[: sinks + len(chunk) + (stop := stop + some.shape[2]) - start]
            attention = entries._replace(keys=entries.keys[:, own], positions=entries.positions[:, own]).attention(
                some, stop
            )
            most = attention[..., sinks : sinks + len(chunk)].amax((1, 2))
            scores[:, chunk.start : chunk.stop] = torch.maximum(scores[:, chunk.start : chunk.stop], most)
        layer.notes["most"] = scores

    def end_replays(self, layers: Sequence[Layer], gather: Gather) -> None:
        """A head that copies looks at every token, so with an even budget its own scores choose at random. With
        `consensus` it keeps the passages that many heads look hard at, which are those that cannot be guessed."""
        if self.consensus:
            strong = gather(torch.stack([(layer.notes["most"] ** 3).mean(0) for layer in layers]).mean(0)).mean(0)
            word, clause = (avg_pool1d(strong[None], span, 1, span // 2) for span in _CONSENSUS_SPANS)
            weights = (word * clause) ** 1.5
            for layer in layers:
                layer.notes["most"] = layer.notes["most"] * weights

    def score(self, layer: Layer, entries: Entries, queries: torch.Tensor, budget: int) -> torch.Tensor:
        return layer.notes.pop("most")
