"""Least frequently used."""

import numpy as np

from ucm.base.arrays import NO_ROW
from ucm.eviction.policy import SECOND_LANE, Policy, Request


class LFU(Policy):
    """A block's level is the number of requests that have found it here."""

    def request(self, request: Request) -> None:
        rows = request.rows[request.rows != NO_ROW]
        self._set_levels(rows, np.minimum(self._levels(rows) + 1, SECOND_LANE - 1))
