"""What the scheduler and the workers tell each other, through vLLM's own channels."""

from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata, KVConnectorWorkerMetadata
from vllm.lora.request import LoRARequest

from ucm.base.keys import digest_of
from ucm.base.owners import UNKNOWN_OWNER
from ucm.base.spec import KVSpec
from ucm.compression import Compress
from ucm.reuse.chunks import Found
from ucm.store.hold import Places

BASE_MODEL = 0  # in place of an adapter's id, which vLLM counts from 1


class DocumentTraits(NamedTuple):
    chunk_spec: KVSpec
    lead_in: tuple[int, ...]
    special_tokens: frozenset[int]
    positions: int  # that the model can rotate keys to


class Description(NamedTuple):
    """Of a worker, at start."""

    specs: list[tuple[int, KVSpec]]  # each with the number of its KV cache group
    host: str
    documents: DocumentTraits | None = None


class ArenaCall(NamedTuple):
    """Keep this arena of the daemon's mapped, and say whether you do."""

    number: int
    arena: bytes


class Question(NamedTuple):
    """Which weights would compute a request with this adapter?"""

    number: int
    lora: LoRARequest | None
    loads_adapter: bool
    rereads: bool  # there was a reset since the last one


class Answer(NamedTuple):
    number: int
    base: bytes | None  # None if the worker cannot tell
    adapter: bytes
    reading: bytes = b""  # with `share_tp`, in the first answer that names these weights


class Origin(NamedTuple):
    """The weights that some KV comes from, as each worker named them."""

    lora_id: int
    base: tuple[bytes, ...]
    adapter: tuple[bytes, ...]
    whole: bytes | None = None  # with `share_tp`, the base model's name at any tensor-parallel size

    @property
    def digest(self) -> bytes:
        if self.whole:  # each rank holds all of an adapter
            return digest_of(self.whole, *sorted(set(self.adapter)))
        return digest_of(*self.base, *self.adapter)


class Blocks(NamedTuple):
    """Of one KV cache group. All ranks use the same keys, each under its own spec."""

    keys: list[bytes]
    page_ids: list[int]
    parent: bytes | None = None


class Rebuild(NamedTuple):
    """A prompt's KV from chunks, behind what vLLM has and what its load brings."""

    tokens: list[int]
    page_table: list[int]
    start_token: int  # of the load
    chunks: list[Found]
    scope: bytes  # it names the salt, the weights and the adapter


class Rebuilt(NamedTuple):
    loaded_tokens: int
    chunk_tokens: int
    lost_chunks: int


class StoreChunks(NamedTuple):
    documents: list[list[int]]
    scope: bytes


class CompressContext(NamedTuple):
    context: list[int]
    setting: Compress
    kept_tokens: int
    keys: list[bytes]


class Control(NamedTuple):
    """A sample for the guard."""

    compression: CompressContext
    question: list[int]
    answer: list[int]
    exact_answer_tokens: int  # 0 if no exact answer is wanted
    end_tokens: frozenset[int]


class ControlResult(NamedTuple):
    errors: list[float]
    evicted_attention: list[float]
    agreement: float
    answer: list[int]


ChoreTask = StoreChunks | CompressContext | Control


class Chore(NamedTuple):
    number: int
    origin: Origin
    task: ChoreTask


class LoadJob(NamedTuple):
    request_id: str
    groups: dict[int, Blocks]
    tokens: int
    places: dict[bytes, Places] | None  # for a layer-wise load, by the namespace of each spec
    origin: Origin | None = None  # what the keys name
    rebuild: Rebuild | None = None
    must_be_whole: bool = False  # vLLM cannot compute what it leaves out
    owner: int = UNKNOWN_OWNER

    @property
    def is_async(self) -> bool:
        return self.places is None


class SaveJob(NamedTuple):
    number: int
    request_id: str
    groups: dict[int, Blocks]
    origin: Origin | None = None
    owner: int = UNKNOWN_OWNER


class Member(NamedTuple):
    request_id: str
    salt: str | None
    mark: tuple[int, int]  # how many tokens it has before the step, and a hash of the last ones
    prompt_tokens: int
    end_tokens: int  # its length when it has made all that it may
    may_remember: bool = True


class Roster(NamedTuple):
    """For the proposer."""

    members: list[Member]  # all requests of the step
    finished: list[str]
    draft_tokens: int | None  # None if the step also reads a prompt


@dataclass
class Plan(KVConnectorMetadata):
    """For one step. Saves start after its forward pass, and cancelled ones end before it."""

    loads: list[LoadJob] = field(default_factory=list)
    saves: list[SaveJob] = field(default_factory=list)
    cancelled_saves: list[int] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)
    arena_call: ArenaCall | None = None
    starts_requests: bool = False
    hands_off: bool = False  # the step ends only when all saves have
    timed_step: int | None = None
    roster: Roster | None = None
    chores: list[Chore] = field(default_factory=list)
    cancelled_chores: list[int] = field(default_factory=list)
    has_document_work: bool = False
    batch_adapters: set[int] | None = None  # with such work, if the step has a batch
    restored_prompts: dict[str, list[int]] = field(default_factory=dict)  # of preempted requests


class LoadReport(NamedTuple):
    request_id: str
    intact_tokens: int
    seconds: float | None  # None if the load says nothing about its tier's speed
    rebuilt: Rebuilt | None = None


@dataclass
class Report(KVConnectorWorkerMetadata):
    """Every worker reports every job once, in whichever step it ends."""

    loads: list[LoadReport] = field(default_factory=list)
    saves: list[tuple[int, bool]] = field(default_factory=list)  # the number, and whether all was stored
    timed_steps: list[int] = field(default_factory=list)
    arenas: list[tuple[int, bool]] = field(default_factory=list)  # a call's number, and whether its arena is kept
    answers: list[Answer] = field(default_factory=list)
    changed: list[int] = field(default_factory=list)  # adapters, or the base model, whose weights are new
    refused_saves: list[int] = field(default_factory=list)  # their keys name weights that the worker no longer has
    chores: list[tuple[int, Any]] = field(default_factory=list)  # the number, and the result or None

    def aggregate(self, other: "Report") -> "Report":
        return Report(*(getattr(self, each.name) + getattr(other, each.name) for each in fields(self)))
