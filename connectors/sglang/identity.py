"""What SGLang's page hashes leave out: the weights, and the settings that change what they compute."""

import functools
import json
import logging
import os
import socket
import threading
from pathlib import Path
from typing import Any

from sglang.srt import runtime_context as context

from ucm.connectors import checkpoint

_log = logging.getLogger(__name__)

_MODEL_FIELDS = (
    *("dtype", "kv_cache_dtype", "quantization", "quantization_param_path"),
    *("json_model_override_args", "model_impl"),
)


class Identity:
    """SGLang does not tell a backend of new weights. It logs the change, though, and the flush that must follow
    starts new storage threads. So a thread that has seen a change stops, and later ones get keys of this run's own."""

    def __init__(self, served_name: str | None, weights: str | None) -> None:
        self._threads = threading.local()
        if not _is_in_server():
            self.model = checkpoint.short_name(served_name or "sglang")
            self._described = weights or checkpoint.digest_of_model(served_name or "")
            return
        model = context.get_model()
        self.model = checkpoint.short_name(model.model_path)
        described = [
            weights or _weights(model),
            [getattr(model, name) for name in _MODEL_FIELDS],
            [context.get_device().device, context.get_exec().kernel.attention_backend],
            [context.get_spec().speculative_draft_model_path, context.get_mm().mm_process_config],
            # Adapters on the command line go by their name and path. Those loaded later get a random id.
            sorted(checkpoint.digest_of_model(each.lora_path) + each.lora_id for each in _adapters()),
        ]
        self._described = json.dumps(described, sort_keys=True, default=str)

    def salt(self) -> str | None:
        """For the calling thread's keys. None if it must neither load nor save."""
        updates = _count_updates()
        if vars(self._threads).setdefault("updates", updates) != updates:
            _warn_once(updates)
            return None
        return f"{self._described} {_this_run()} {updates}" if updates else self._described


@functools.lru_cache(maxsize=1)
def _warn_once(updates: int) -> None:
    _log.warning("the weights were updated; UCM neither loads nor saves until the next /flush_cache")


def _is_in_server() -> bool:
    try:
        context.get_model()
    except ValueError:
        return False
    return True


def _weights(model: Any) -> str:
    if model.load_format == "dummy":
        return f"dummy {context.get_device().random_seed}"
    return checkpoint.digest_of_model(model.model_path, model.revision, model.download_dir)


def _adapters() -> list[Any]:
    return list(context.get_lora().lora_paths or [])


def _count_updates() -> int:
    changes = context.get_context().overrides_log()
    return sum("model_path" in fields or "weight_version" in fields for _, fields in changes)


def _this_run() -> str:
    """The same in all ranks on one host, since some read what another has saved."""
    parent = os.getppid()
    started_at = Path(f"/proc/{parent}/stat").read_text().rpartition(")")[2].split()[19]
    return f"{socket.gethostname()} {Path('/proc/sys/kernel/random/boot_id').read_text()} {parent} {started_at}"
