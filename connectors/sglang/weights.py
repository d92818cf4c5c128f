"""Names the weights that an engine holds, follows their updates, and knows when it holds KV of other weights."""

import functools
import threading
import uuid
from dataclasses import dataclass
from enum import Enum

import torch

from ucm.base.errors import InvalidArgumentError
from ucm.base.keys import digest_of
from ucm.connectors.sglang import identity, layers
from ucm.connectors.sglang.engine import Engine
from ucm.connectors.sglang.listener import Listener, Step
from ucm.connectors.sglang.ranks import Board
from ucm.connectors.sglang.sharing import SharedName

_CHILD_NAME = "ucm_listener"
_START_TIMEOUT_S = 300
_ATTACH_TIMEOUT_S = 30  # another rank may have refused


class Pause(Enum):
    """Why no page may be loaded or saved. The values are counters."""

    UNKNOWN_WEIGHTS = "skipped_blocks_unknown_weights"
    OLD_KV = "skipped_blocks_old_kv"


@dataclass(frozen=True)
class _Moment:
    """The engine at the last step of an update."""

    flush_mark: object
    forward_passes: int
    holds_kv: bool
    kv_digest: bytes | None  # of the weights that computed all that KV, if one set did


class Weights:
    """One for a process, since updates go on while no backend is attached."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._board = Board.of_world()
        self.run_id = self._board.run_id
        self.failed_clears: dict[str, int] = {}  # by the model's name
        runners = engine.runners
        self.kind = str(runners[0].model_config.hf_config.model_type)
        self._models = [runner.model for runner in runners]
        self._constants = [*map(identity.digest_of_config, runners), identity.digest_of_adapters(runners[0])]
        self._generation = 0  # steps of the model's updates, which all ranks count alike
        self._begun: set[int] = set()  # places in _models
        self._is_changing = False
        self._digest: bytes | None = None  # over all ranks
        self._is_agreed = False  # whether that is of this generation
        self._moment: _Moment | None = None
        self._shared: SharedName | None = None  # once a backend has asked for it
        self._read()
        for place, model in enumerate(self._models):
            model.add_module(_CHILD_NAME, Listener(functools.partial(self._on_step, place)))

    def share(self) -> None:
        """From now on they also have a name that is the same at any tensor-parallel size. Raises if they cannot."""
        with self._lock:
            _check_awake(self._engine)
            for runner in self._engine.runners:
                layers.check_unpadded(runner.model_config.hf_text_config)
            self._shared = self._shared or SharedName(self._models, self._constants)
            if not self._is_changing:  # or else they are read when the update ends
                self._shared.check(self._generation, self._patience_s())

    def await_ranks(self) -> None:
        """Only at the start, so that all ranks can name the weights in the layout that SGLang then asks for."""
        if not self._engine.has_started:
            self._board.wait(self._generation, _START_TIMEOUT_S)

    def current(self, is_for_saving: bool = False, is_shared: bool = False) -> bytes | Pause:
        """The digest of the weights, if all the KV in the engine is theirs. `is_shared` needs a `share` first."""
        with self._lock:
            if self._is_changing and self._has_ended_silently():
                self._read()
            if is_for_saving and not self._is_changing and not self._is_intact():
                return Pause.UNKNOWN_WEIGHTS
            judged = self._judge()
            if is_shared and self._shared and isinstance(judged, bytes):
                return self._shared.of(self._generation, judged) or Pause.UNKNOWN_WEIGHTS
            return judged

    def last_known(self, is_shared: bool = False) -> bytes | None:
        with self._lock:
            self._judge()
            if not (is_shared and self._shared and self._digest):
                return self._digest
            return self._shared.of(self._generation, self._digest) or self._shared.latest

    def _patience_s(self) -> float:
        if not self._engine.has_started:
            return _START_TIMEOUT_S
        return 0 if self._engine.has_stages else _ATTACH_TIMEOUT_S  # stages attach one after another

    def _judge(self) -> bytes | Pause:
        if self._is_changing:
            return Pause.UNKNOWN_WEIGHTS
        if not self._is_agreed:
            if (digest := self._board.read(self._generation)) is None:
                return Pause.UNKNOWN_WEIGHTS
            self._digest, self._is_agreed = digest, True
        assert self._digest
        moment = self._moment
        if moment is None or not moment.holds_kv or moment.flush_mark is not self._engine.flush_mark:
            return self._digest
        return self._digest if moment.kv_digest == self._digest else Pause.OLD_KV

    def _on_step(self, place: int, step: Step) -> None:
        """On the scheduler's thread, so that nothing is computed meanwhile."""
        with self._lock:
            engine = self._engine
            self._moment = _Moment(engine.flush_mark, engine.forward_passes, engine.holds_kv(), self._kv_digest())
            self._is_changing = True
            self._board.withdraw()
            if place == 0:  # not every rank has a draft
                self._generation += 1
            if step is Step.BEGUN:
                self._begun.add(place)
            elif step is Step.ENDED:
                self._begun.discard(place)
                if not self._begun:
                    self._read()

    def _kv_digest(self) -> bytes | None:
        if not self._is_changing:
            judged = self._judge()
            return judged if isinstance(judged, bytes) and self._is_intact() else None
        assert self._moment
        if self._moment.forward_passes != self._engine.forward_passes:  # on weights that were never read
            return None
        return self._moment.kv_digest

    def _has_ended_silently(self) -> bool:
        """As a failed update does. The scheduler has left it if it has computed or flushed since."""
        engine, moment = self._engine, self._moment
        if moment is None or self._begun or engine.is_asleep:
            return False
        return moment.forward_passes != engine.forward_passes or moment.flush_mark is not engine.flush_mark

    def _is_intact(self) -> bool:
        """A sleep discards the weights, and /weights_checker can scramble them, with no update."""
        return identity.digest_of_sample(self._models[0]) == self._sample

    def _read(self) -> None:
        if self._shared:
            self._shared.post(self._generation)
        self._board.post(self._generation, digest_of(*self._constants, *map(identity.digest_of_weights, self._models)))
        self._sample = identity.digest_of_sample(self._models[0])
        self._is_changing = self._is_agreed = False


class NoWeights:
    """For tools that drive a backend with no model in the process. Their pages meet no server's."""

    kind = "sglang"

    def __init__(self, model_name: str | None) -> None:
        self._digest = digest_of(b"no weights", (model_name or "").encode())
        self.run_id = uuid.uuid4().hex
        self.failed_clears: dict[str, int] = {}

    def share(self) -> None:
        """Their name is the same on all ranks already."""

    def await_ranks(self) -> None:
        """There are no others."""

    def current(self, is_for_saving: bool = False, is_shared: bool = False) -> bytes | Pause:
        return self._digest

    def last_known(self, is_shared: bool = False) -> bytes | None:
        return self._digest


_followed: dict[torch.nn.Module, Weights] = {}


def follow(engine: Engine) -> Weights:
    model = engine.runners[0].model
    if model not in _followed:
        _check_awake(engine)
        # Nothing says which weights computed the KV from before.
        if engine.has_started and engine.holds_kv() and not engine.flush():
            raise InvalidArgumentError("UCM can be attached only to a server that is idle")
        _followed[model] = Weights(engine)
    return _followed[model]


def _check_awake(engine: Engine) -> None:
    if engine.is_asleep:
        raise InvalidArgumentError("UCM cannot read the weights while they are released; resume them first")
