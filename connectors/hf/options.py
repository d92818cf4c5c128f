"""Which of a runner's algorithms go together."""

from ucm.attention.scorers.base import ALL
from ucm.base.errors import InvalidArgumentError
from ucm.compression import Compress, Guard
from ucm.reuse import ChunkReuse
from ucm.sparse import Sparse
from ucm.speculation import PMRTree


def check_options(
    compress: Compress | None,
    guard: Guard | None,
    sparse: Sparse | None,
    reuse: ChunkReuse | None,
    draft: PMRTree | None,
) -> None:
    for name, given, kind, package in (
        ("compress", compress, Compress, "compression"),
        ("guard", guard, Guard, "compression"),
        ("sparse", sparse, Sparse, "sparse"),
        ("reuse", reuse, ChunkReuse, "reuse"),
        ("draft", draft, PMRTree, "speculation"),
    ):
        if given is not None and not isinstance(given, kind):
            raise InvalidArgumentError(f"{name} must be a ucm.{package}.{kind.__name__}")
    reads_every_token = compress and (
        compress.is_capped or compress.prefill_block or compress.scorer.queries_needed == ALL
    )
    for is_refused, reason in (
        (guard and not compress, "a guard watches compression: give `compress` too"),
        (sparse and compress, "sparse attention keeps all KV and compression drops it: give one of the two"),
        (
            sparse and reuse,
            "sparse attention reads stored KV, and repaired KV is never stored: give one of the two",
        ),
        (
            draft and (sparse or compress),
            "drafting does not combine with sparse attention or compression: they choose KV token by token, so "
            "verifying several tokens at once would change the answer",
        ),
        (reuse and guard, "a guard would blame compression for the errors of chunk reuse: give one of the two"),
        (
            reuse and reads_every_token,
            f"chunk reuse does not combine with {compress}, which must compute every token: use a ratio or a format, "
            "with no cap, no prefill_block and no scorer that sums attention",
        ),
    ):
        if is_refused:
            raise InvalidArgumentError(reason)
