"""What a cursor's vote is worth. tools/draft_weights.py fits these numbers."""

import struct
from typing import NamedTuple


class Weights(NamedTuple):
    """Log-odds, in the order of `Weights` in native/drafts.h."""

    # A match of one token, by its source.
    prompt: float = -0.95
    answer: float = -1.58
    response: float = -4.02
    document: float = -4.1
    length: float = 1.71  # times the logarithm of the match's length
    second_token: float = 0.18
    frequency: float = 0.95  # the power to which the number of agreeing votes is raised
    nearness: float = 0.09  # within the request, times minus the logarithm of the distance
    recency: float = 0.5  # what a source loses in time, half of it in a thousand requests
    similarity: float = 2.18  # times the cosine of the source's and the request's sketches
    # A partial match has credit: the logarithm of the length that broke off, less the costs below.
    credit: float = 0.67
    credit_fade: float = 0.03  # for each token that has matched since
    gap: float = 0.31  # times the logarithm of the tokens that were put in
    skip: float = 0.24  # times that of the difference to the tokens that were left out
    blind: float = -2.1  # when no token has matched yet,
    blind_insertion: float = -1.6  # and it is guessed that none was left out,
    blind_uneven: float = -0.25  # or another number than were put in
    # The token that came in place of a rejected one is offered in its place from then on.
    swap: float = -1.29
    swap_rate: float = 1.12
    swapped: float = 1.1  # credit for going on behind it
    # How fast verdicts on pairs of tokens, and the request's trust in each source, follow what happens.
    rejection_rate: float = 0.55
    trust_rate: float = 0.11

    def packed(self) -> bytes:
        return struct.pack(f"{len(self)}f", *self)
