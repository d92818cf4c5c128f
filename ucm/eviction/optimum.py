"""The offline optimum, for the simulator: it evicts the block whose next request is furthest away."""

import numpy as np

from ucm.base.arrays import Int64s, Rows
from ucm.eviction.policy import Marks, Policy

_FURTHEST = 1 << 40


class Optimum(Policy):
    """Its tier adds a request's blocks before it evicts, so that they can be the ones to go."""

    def add(self, rows: Rows, parents: Rows, marks: Marks) -> None:
        self.leaves.add(rows, parents, np.full(len(rows), _FURTHEST))

    def touch(self, rows: Rows) -> None:
        """Only the future counts."""

    def foresee(self, rows: Rows, next_requests: Int64s) -> None:
        self.leaves.set_ranks(rows, _FURTHEST - next_requests)
