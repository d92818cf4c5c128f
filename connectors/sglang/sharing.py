"""A second name for an engine's weights, which is the same at any tensor-parallel size."""

import logging

import torch

from ucm.base.errors import UnsupportedModelError
from ucm.connectors import whole
from ucm.connectors.sglang import identity
from ucm.connectors.sglang.ranks import Board

_log = logging.getLogger(__name__)


class SharedName:
    """Each rank posts a reading of its parts for each generation of the weights, and joins those of all."""

    def __init__(self, models: list[torch.nn.Module], constants: list[bytes]) -> None:
        self._models = models
        self._constants = constants
        self._board = Board.of_world("readings")
        self._joined_for: tuple[int, bytes] | None = None  # a draft's update starts no generation
        self.latest: bytes | None = None

    def check(self, generation: int, timeout_s: float) -> None:
        """Posts, and raises unless the ranks make up a whole, as far as they have posted in time."""
        self._board.post(generation, identity.reading_of_weights(self._models, self._constants))
        self._board.wait(generation, timeout_s)
        if readings := self._board.posts(generation):
            whole.join(readings)

    def post(self, generation: int) -> None:
        """After an update, which must not fail for this."""
        try:
            reading = identity.reading_of_weights(self._models, self._constants)
        except UnsupportedModelError as error:
            _log.warning("UCM cannot find this rank's part of the weights: %s", error)
            reading = b""
        self._board.post(generation, reading)

    def of(self, generation: int, split_name: bytes) -> bytes | None:
        """None until all ranks have posted. Weights that make up no whole go by the name of their split."""
        if (generation, split_name) != self._joined_for:
            if (readings := self._board.posts(generation)) is None:
                return None
            try:
                self.latest = whole.join(readings)
            except UnsupportedModelError as error:
                _log.warning("only servers of this tensor-parallel size share these weights' pages: %s", error)
                self.latest = split_name
            self._joined_for = generation, split_name
        return self.latest
