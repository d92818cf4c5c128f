"""What the scheduler and the workers tell each other, through vLLM's own channels."""

from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from ucm.base.spec import KVSpec


@dataclass
class Handshake(KVConnectorHandshakeMetadata):
    specs: dict[int, KVSpec]  # for each of vLLM's KV cache groups that has layers on this worker
    host: str


class Blocks(NamedTuple):
    """Of one KV cache group. All ranks use the same keys, each under its own spec."""

    keys: list[bytes]
    page_ids: list[int]
    parent: bytes | None = None


class LoadJob(NamedTuple):
    request_id: str
    groups: dict[int, Blocks]
    tokens: int
    is_async: bool


class SaveJob(NamedTuple):
    number: int
    request_id: str
    groups: dict[int, Blocks]


class Member(NamedTuple):
    request_id: str
    salt: str | None
    mark: tuple[int, int]  # how many tokens it has before the step, and a hash of the last ones
    prompt_tokens: int
    end_tokens: int  # its length when it has made all that it may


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
    timed_step: int | None = None
    roster: Roster | None = None


class LoadReport(NamedTuple):
    request_id: str
    intact_tokens: int
    seconds: float | None  # None if the load says nothing about its tier's speed


@dataclass
class Report(KVConnectorWorkerMetadata):
    """Every worker reports every job once, in whichever step it ends."""

    loads: list[LoadReport] = field(default_factory=list)
    saves: list[tuple[int, bool]] = field(default_factory=list)  # the number, and whether all was stored
    timed_steps: list[int] = field(default_factory=list)

    def aggregate(self, other: "Report") -> "Report":
        return Report(self.loads + other.loads, self.saves + other.saves, self.timed_steps + other.timed_steps)
