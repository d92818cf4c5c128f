"""What a cursor's vote is worth. tools/draft_weights.py fits these numbers."""

import struct
from typing import NamedTuple


class Weights(NamedTuple):
    """Log-odds, in the order of `Weights` in native/drafts.h."""

    # A match of one token, by its source.
    prompt: float = -1.02
    answer: float = -1.74
    response: float = -4.03
    document: float = -4.15
    length: float = 1.71  # times the logarithm of the match's length
    second_token: float = 0.17
    frequency: float = 0.98  # the power to which the number of agreeing votes is raised
    nearness: float = 0.09  # within the request, times minus the logarithm of the distance
    recency: float = 0.5  # what a source loses in time, half of it in a thousand requests
    similarity: float = 2.13  # times the cosine of the source's and the request's sketches
    # A partial match has credit: the logarithm of the length that broke off, less the costs below.
    credit: float = 0.67
    credit_fade: float = 0.03  # for each token that has matched since
    gap: float = 0.31  # times the logarithm of the tokens that were put in
    skip: float = 0.23  # times that of the difference to the tokens that were left out
    blind: float = -2.12  # when no token has matched yet,
    blind_insertion: float = -3.51  # and it is guessed that none was left out,
    blind_uneven: float = -0.16  # or another number than were put in
    # The token that came in place of a rejected one is offered in its place from then on.
    swap: float = -1.56
    swap_rate: float = 1.19
    resumed: float = 1.06  # once its source has gone on behind it
    swapped: float = 1.09  # credit for going on there again
    # How fast verdicts on pairs of tokens, and the request's trust in each source, follow what happens.
    rejection_rate: float = 0.55
    trust_rate: float = 0.11

    def packed(self) -> bytes:
        return struct.pack(f"{len(self)}f", *self)
