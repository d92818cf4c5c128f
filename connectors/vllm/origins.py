"""Which weights compute each request. Only the workers know, so the scheduler asks them."""

import itertools
import logging
import weakref
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.request import Request

from ucm.base.errors import UnsupportedModelError
from ucm.connectors import whole
from ucm.connectors.vllm.messages import BASE_MODEL, Answer, Origin, Plan, Question, Report

_log = logging.getLogger(__name__)

_Label = tuple[str, str] | None  # all that vLLM's own hashes say of the weights: an adapter's name and path


@dataclass(eq=False)
class Inquiry:
    lora: LoRARequest | None
    is_open: bool = True
    is_outdated: bool = False
    origin: Origin | None = None  # None once it is closed, if the weights are in doubt
    answers: list[Answer] = field(default_factory=list)

    @property
    def lora_id(self) -> int:
        return int(self.lora.lora_int_id) if self.lora else BASE_MODEL

    @property
    def label(self) -> _Label:
        return (self.lora.lora_name, self.lora.lora_path) if self.lora else None


class Origins:
    """The answer for the base model holds until a reset or a change. An adapter is asked about for each request,
    since vLLM may drop it or read it again at any time."""

    def __init__(self, config: VllmConfig, pool: BlockPool, workers: int) -> None:
        self._has_prefix_cache = config.cache_config.enable_prefix_caching
        self._adapter_slots = config.lora_config.max_loras if config.lora_config else 0
        self._pool = pool
        self._workers = workers
        self._prefix_cache = pool.cached_block_hash_to_block
        self._cached: dict[_Label, Origin | None] = {}  # whose KV vLLM's own cache has; None for a mixture
        self.latest: Origin | None = None
        self._must_reread = False
        self._base: Inquiry | None = None
        self._in_use = weakref.WeakSet[Inquiry]()
        self._unsent: list[Inquiry] = []
        self._sent: dict[int, Inquiry] = {}
        self._numbers = itertools.count()
        self._wholes = _Wholes()

    def ask(self, lora: LoRARequest | None) -> Inquiry:
        self.notice_reset()
        if lora is None and self._base and not self._base.is_outdated:
            return self._base
        inquiry = Inquiry(lora)
        self._in_use.add(inquiry)
        self._unsent.append(inquiry)
        if lora is None:
            self._base = inquiry
        return inquiry

    def origin_of(self, inquiry: Inquiry) -> Origin | None:
        """None unless all KV that its request has, or can get from vLLM's own cache, is of these weights."""
        self.notice_reset()
        if inquiry.is_outdated or (self._has_prefix_cache and self._cached.get(inquiry.label) is None):
            return None
        return inquiry.origin

    def notice_reset(self) -> None:
        """A plain reset reaches no connector, but it leaves the pool with a new table."""
        if self._pool.cached_block_hash_to_block is not self._prefix_cache:
            self._prefix_cache = self._pool.cached_block_hash_to_block
            self._cached.clear()
            self.forget()

    def forget(self) -> None:
        """New weights may come after a reset as well as before it, so they are read only when a request is to run."""
        self._must_reread = True
        self._unsent = []
        for inquiry in self._in_use:
            inquiry.is_outdated = True

    def write_into(self, plan: Plan, batch: Iterable[Request]) -> None:
        """An adapter is loaded for its question only where that moves none that the step's `batch` runs on."""
        self.notice_reset()
        if not self._unsent:
            return
        running = defaultdict(list)
        for request in batch:
            if request.lora_request:
                running[request.lora_request.lora_int_id].append(request.lora_request)
        in_slots = set(running)
        inquiries, self._unsent = self._unsent, []
        for inquiry in inquiries:
            lora, lora_id = inquiry.lora, inquiry.lora_id
            if lora is None:
                self._send(inquiry, plan, loads_adapter=False)
            elif lora_id in running:
                if lora.load_inplace and not all(other.load_inplace for other in running[lora_id]):
                    self._close(inquiry, None)  # it will replace the adapter that is there now
                else:
                    self._send(inquiry, plan, loads_adapter=False)
            elif lora_id in in_slots or len(in_slots) < self._adapter_slots:
                in_slots.add(lora_id)
                self._send(inquiry, plan, loads_adapter=True)
            else:
                self._unsent.append(inquiry)

    def take_report(self, report: Report) -> None:
        """A step's answers already describe what its changes left."""
        self.notice_reset()
        for lora_id in set(report.changed):
            self._take_change(lora_id)
        for answer in report.answers:
            inquiry = self._sent[answer.number]
            inquiry.answers.append(answer)
            if len(inquiry.answers) == self._workers:
                self._close(self._sent.pop(answer.number), _combined(inquiry, self._wholes))

    def _send(self, inquiry: Inquiry, plan: Plan, loads_adapter: bool) -> None:
        self._sent[number := next(self._numbers)] = inquiry
        plan.questions.append(Question(number, inquiry.lora, loads_adapter, self._must_reread))
        self._must_reread = False

    def _close(self, inquiry: Inquiry, origin: Origin | None) -> None:
        inquiry.is_open, inquiry.origin, inquiry.answers = False, origin, []
        self.latest = origin or self.latest
        if self._has_prefix_cache and not inquiry.is_outdated:
            cached = self._cached.setdefault(inquiry.label, origin)
            is_same = cached and origin and cached.digest == origin.digest
            self._cached[inquiry.label] = origin if is_same else None

    def _take_change(self, lora_id: int) -> None:
        for label, origin in self._cached.items():
            if origin and lora_id in (BASE_MODEL, origin.lora_id):
                self._cached[label] = None
        for inquiry in self._in_use:
            if not (inquiry.is_open or inquiry.is_outdated) and lora_id in (BASE_MODEL, inquiry.lora_id):
                inquiry.is_outdated, inquiry.origin = True, None


class _Wholes:
    """With `share_tp`, the name of the weights that all workers hold together."""

    def __init__(self) -> None:
        self._readings: dict[bytes, bytes] = {}  # by a worker's own name for its weights
        self._bases: tuple[bytes, ...] = ()
        self._name: bytes | None = None

    def take_readings(self, answers: list[Answer]) -> None:
        self._readings |= {answer.base: answer.reading for answer in answers if answer.base and answer.reading}

    def name_of(self, bases: tuple[bytes, ...]) -> bytes | None:
        if bases != self._bases:
            self._readings = {base: self._readings[base] for base in bases if base in self._readings}
            self._bases, self._name = bases, None
            if self._readings:
                try:
                    self._name = whole.join(self._readings.get(base, b"") for base in bases)
                except UnsupportedModelError as error:
                    _log.warning("only engines of this tensor-parallel size share these weights' blocks: %s", error)
        return self._name


def _combined(inquiry: Inquiry, wholes: _Wholes) -> Origin | None:
    wholes.take_readings(inquiry.answers)
    bases = tuple(sorted(answer.base for answer in inquiry.answers if answer.base is not None))
    if len(bases) < len(inquiry.answers):
        return None
    adapters = [answer.adapter for answer in inquiry.answers]
    return Origin(inquiry.lora_id, bases, tuple(sorted(adapters)), wholes.name_of(bases))
