import functools
import importlib
from gc import collect as collect_garbage
from unittest import mock

import pytest
from vllm import ModelRegistry
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.distributed.kv_transfer import ensure_kv_transfer_shutdown
from vllm.model_executor.models.mimo_mtp import MiMoMTP

import ucm
from tests.engines.vllm.engine import Engine
from tests.support.daemon import Daemon
from tests.support.models import tiny_model
from ucm.connectors.vllm import coded
from ucm.store.view import KV

_MODULES = {
    "LlamaForCausalLM": "llama",
    "EagleLlamaForCausalLM": "llama_eagle",
    "MistralForCausalLM": "mistral",
    "Gemma2ForCausalLM": "gemma2",
    "DeepseekV3ForCausalLM": "deepseek_v2",
    "Lfm2ForCausalLM": "lfm2",
    "MiMoForCausalLM": "mimo",
    "JambaForCausalLM": "jamba",
    "NemotronHForCausalLM": "nemotron_h",
    "Qwen3NextForCausalLM": "qwen3_next",
}
_WIDE_ENOUGH = {"hidden_size": 128, "head_dim": 32, "max_position_embeddings": 1024}


@pytest.fixture(scope="session", autouse=True)
def quick_starts():
    """vLLM would inspect each architecture in a new process, and collect garbage nine times for each engine."""
    for architecture, module in _MODULES.items():
        model = getattr(importlib.import_module(f"vllm.model_executor.models.{module}"), architecture)
        ModelRegistry.register_model(architecture, model)
    ModelRegistry.register_model("MiMoMTPModel", MiMoMTP)
    with mock.patch("gc.collect", lambda *_: 0):
        yield


@pytest.fixture(scope="module", autouse=True)
def no_closed_engines():
    """Only a collection frees them, and a whole run would keep several GB."""
    yield
    collect_garbage()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives a small random model's folder, and the model."""

    @functools.cache
    def saved(architecture="llama", seed=0, **changes):
        changes = {name: list(value) if isinstance(value, range | tuple) else value for name, value in changes.items()}
        model = tiny_model(architecture, seed, **_WIDE_ENOUGH | changes)
        model.save_pretrained(folder := tmp_path_factory.mktemp(architecture))
        return folder, model

    return saved


@pytest.fixture(scope="session")
def lasting_daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("d"), host_size="256MiB") as daemon:
        yield daemon


@pytest.fixture
def store(lasting_daemon):
    with ucm.connect(lasting_daemon.address) as store:
        store.clear()
        yield store


@pytest.fixture
def start(checkpoint, lasting_daemon, store):
    """Starts an engine in place of the last one: a process has room for one."""
    running = []

    def started(folder=None, options=(), **arguments):
        while running:
            running.pop().close()
        options = dict(options)
        address = {} if {"host_size", "disk_size"} & options.keys() else {"address": lasting_daemon.address}
        running.append(Engine(folder or checkpoint()[0], address | options, **arguments))
        return running[0]

    yield started
    while running:
        running.pop().close()


@pytest.fixture
def no_half_started_engine():
    yield
    ensure_kv_transfer_shutdown()
    cleanup_dist_env_and_memory()


@pytest.fixture
def plain_cpu_cache(monkeypatch):
    """Unlike vLLM's own CPU kernels, the stand-ins lay the cache out as a GPU's do."""
    monkeypatch.setattr(coded, "PLAIN_BACKENDS", coded.PLAIN_BACKENDS | {"CPU_ATTN"})


@pytest.fixture
def model(checkpoint):
    return checkpoint()[1]


@pytest.fixture
def lose_blocks(monkeypatch):
    """Makes the next asynchronous loads' blocks vanish after the lookup, from the one at this place on."""
    places, load = [], KV.load

    def load_after_loss(kv, keys, page_ids):
        kv.delete(keys[places.pop(0) :] if places else [])
        return load(kv, keys, page_ids)

    monkeypatch.setattr(KV, "load", load_after_loss)
    return lambda *new: places.extend(new)
