"""A worker's tasks for documents. Each step runs one pass for them, behind its own, and no larger than that may be."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from ucm.attention.readings import Reading
from ucm.connectors.vllm.documents.tasks import Task, TaskError, Tasks
from ucm.connectors.vllm.messages import (
    BASE_MODEL,
    Chore,
    CompressContext,
    LoadJob,
    LoadReport,
    Origin,
    Plan,
    Report,
    StoreChunks,
)
from ucm.connectors.vllm.weights import Weights
from ucm.store.load import Load

_log = logging.getLogger(__name__)

_MOST_STEPS_WITH_NO_SLOT = 64  # for its adapter


@dataclass(eq=False)
class _Running:
    name: str | int  # a request's id, or a chore's number
    origin: Origin
    task: Task[Any]
    loads: list[Load]
    due: Reading | None = None
    steps_with_no_slot: int = 0
    waits_since: int = 0  # the number of a pass, which is the same on all ranks


class Work:
    """Rebuilds share passes. Chores take turns, since each holds a document's KV outside vLLM's memory."""

    def __init__(self, config: VllmConfig, runner: Any, tasks: Tasks, weights: Weights) -> None:
        self.describe = tasks.describe
        self._runner = runner
        self._model = tasks.model
        self._tasks = tasks
        self._weights = weights
        self._adapter_slots = config.lora_config.max_loras if config.lora_config else 0
        self._rebuilds: list[_Running] = []
        self._chores: list[_Running] = []
        self._ended: list[tuple[_Running, Any]] = []  # each with its result, or None if it failed
        self._step = Plan()
        self._passes = 0

    def begin_step(self, plan: Plan) -> None:
        self._step = plan
        self._chores += [
            _Running(each.number, each.origin, self._task_of(each), [], waits_since=self._passes)
            for each in plan.chores
        ]
        for running in [each for each in self._chores if each.name in plan.cancelled_chores]:
            self._end(running)
        for request_id, prompt in plan.restored_prompts.items():
            # The V1 runner keeps a preempted request's prompt. V2 is sent it again.
            if known := getattr(self._runner, "requests", {}).get(request_id):
                known.prompt_token_ids, known.num_prompt_tokens = prompt, len(prompt)

    def add_rebuild(self, job: LoadJob, prefix_loads: list[Load]) -> None:
        assert job.origin is not None
        task = self._tasks.rebuild(job, prefix_loads)
        self._rebuilds.append(_Running(job.request_id, job.origin, task, prefix_loads, waits_since=self._passes))

    def drop_all(self) -> None:
        for running in [*self._rebuilds, *self._chores]:
            self._end(running)

    def advance(self, finished_request_ids: set[str], results: KVConnectorTransferResults, report: Report) -> None:
        for running in [each for each in self._rebuilds if each.name in finished_request_ids]:
            self._end(running)
        if self._rebuilds or self._chores:
            with torch.inference_mode():
                self._drop_outdated()
                self._run_pass()
        ended, self._ended = self._ended, []
        for running, result in ended:
            if isinstance(running.name, int):
                report.chores.append((running.name, result))
                continue
            report.loads.append(LoadReport(running.name, result.loaded_tokens if result else 0, None, result))
            results.finished_recving.add(running.name)
            if result is None and running.name not in finished_request_ids:
                results.failed_recving.add(running.name)

    def _task_of(self, chore: Chore) -> Task[Any]:
        if isinstance(chore.task, StoreChunks):
            return self._tasks.store_chunks(chore.task)
        if isinstance(chore.task, CompressContext):
            return self._tasks.compress(chore.task)
        return self._tasks.control(chore.task)

    def _drop_outdated(self) -> None:
        everything = [*self._rebuilds, *self._chores]
        own = [self._weights.holds(each.origin) and self._model.has_adapter(each.origin.lora_id) for each in everything]
        for running, is_sound in zip(everything, self._model.ranks.least(*own), strict=True):
            if not is_sound:
                self._end(running)

    def _run_pass(self) -> None:
        candidates = [each for each in [*self._rebuilds, *self._chores[:1]] if self._has_slot(each)]
        if not candidates:
            return
        candidates.sort(key=lambda each: each.waits_since)
        self._passes += 1
        lora_id, room = candidates[0].origin.lora_id, self._tasks.pass_tokens
        batch: list[tuple[_Running, Reading]] = []
        with self._model.adapted(lora_id, is_step_running=self._step.batch_adapters is not None):
            for running in (each for each in candidates if each.origin.lora_id == lora_id):
                if running.due is None:
                    self._resume(running, None)
                if running.due is not None:
                    if len(running.due.token_ids) > room:
                        continue  # it goes first next time
                    room -= len(running.due.token_ids)
                    batch.append((running, running.due))
                running.waits_since = self._passes
            with self._failing_together([running for running, _ in batch]):
                states = self._model.run([reading for _, reading in batch]) if batch else []
                for (running, _), hidden in zip(batch, states, strict=True):
                    self._resume(running, hidden)

    def _has_slot(self, running: _Running) -> bool:
        asked = {question.lora.lora_int_id for question in self._step.questions if question.lora}
        taken, lora_id = asked | (self._step.batch_adapters or set()), running.origin.lora_id
        if lora_id == BASE_MODEL or lora_id in taken or len(taken) < self._adapter_slots:
            return True
        running.steps_with_no_slot += 1
        if running.steps_with_no_slot == _MOST_STEPS_WITH_NO_SLOT:
            self._end(running)
        return False

    def _resume(self, running: _Running, hidden: Any) -> None:
        with self._failing_together([running]):
            try:
                running.due = running.task.send(hidden)
            except StopIteration as stop:
                self._end(running, stop.value)

    @contextlib.contextmanager
    def _failing_together(self, batch: list[_Running]) -> Iterator[None]:
        try:
            yield
        except (TaskError, torch.OutOfMemoryError) as error:
            if self._model.ranks.count > 1 and not isinstance(error, TaskError):
                raise  # the other ranks are in the middle of the pass
            _log.warning("work on a document was given up: %s", str(error).partition("\n")[0])
            for running in batch:
                self._end(running)

    def _end(self, running: _Running, result: Any = None) -> None:
        running.task.close()
        running.due = None
        for load in running.loads:
            load.cancel()
        (self._chores if isinstance(running.name, int) else self._rebuilds).remove(running)
        self._ended.append((running, result))
