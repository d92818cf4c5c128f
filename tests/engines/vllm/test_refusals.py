"""What cannot work is refused at start, with what to change."""

import importlib

import pytest
import torch
import vllm
from vllm.distributed import cleanup_dist_env_and_memory

import ucm
from tests.engines.vllm.engine import WINDOWED
from ucm.connectors.vllm import pages, support


@pytest.fixture(autouse=True)
def no_half_started_engine():
    yield
    cleanup_dist_env_and_memory()


@pytest.mark.parametrize(
    ("options", "arguments", "hint"),
    [
        ({"hostsize": "1GiB"}, {}, "did you mean 'host_size'"),
        ({"gpu_size": "1GiB"}, {}, "remove gpu_size"),
        ({"load_mode": "sync"}, {}, "did you mean 'async'"),
        ({"load_mode": "layerwise"}, {"async_scheduling": True}, "--no-async-scheduling"),
        ({"host_size": "1000TiB"}, {}, "of memory is available"),
        ({"address": "unix:///nonexistent/ucm.sock"}, {}, "cannot connect to the daemon"),
    ],
)
def test_a_wrong_setting_is_refused(start, options, arguments, hint):
    with pytest.raises(ucm.UCMError, match=hint):
        start(options=options, **arguments)


def test_layerwise_loads_are_refused_where_vllm_could_not_recover(start, checkpoint):
    with pytest.raises(ucm.InvalidArgumentError, match="use load_mode 'async'"):
        start(checkpoint(WINDOWED[0][0], **WINDOWED[0][1])[0], {"load_mode": "layerwise"})


def test_the_v2_runner_gets_no_layerwise_loads(start, monkeypatch):
    engine = start()
    config, cache = engine.core.vllm_config, engine.scheduler.kv_cache_config
    assert support.read_load_mode(config, cache) == "auto"
    monkeypatch.setattr(type(config), "use_v2_model_runner", True)
    assert support.read_load_mode(config, cache) == "async"


def test_recurrent_state_is_refused(start, checkpoint):
    folder, _ = checkpoint("lfm2", full_attn_idxs=range(1, 2), conv_dim=128, block_dim=128)
    with pytest.raises(ucm.UnsupportedModelError, match="recurrent layers"):
        start(folder)


def test_an_unknown_layout_is_refused():
    with pytest.raises(ucm.UnsupportedModelError, match="does not know the KV layout"):
        pages._as_pages("layer", torch.zeros(2, 8, 16, 2, 32), blocks=8)


@pytest.mark.parametrize("version", ["0.31.2", "0.34.0", "0.330.0"])
def test_another_version_is_refused(monkeypatch, version):
    monkeypatch.setattr(vllm, "__version__", version)
    with pytest.raises(ucm.InvalidArgumentError, match=r"Install vllm==0\.33"):
        _ = importlib.import_module("ucm.connectors.vllm").UCMConnector
