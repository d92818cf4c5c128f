"""What cannot work is refused at start, with what to change."""

import importlib

import pytest
import torch
import vllm

import ucm
from tests.engines.vllm.engine import transfer_config
from ucm.connectors.vllm import pages

pytestmark = pytest.mark.usefixtures("no_half_started_engine")


@pytest.mark.parametrize(
    ("options", "arguments", "hint"),
    [
        ({"hostsize": "1GiB"}, {}, "did you mean 'host_size'"),
        ({"gpu_size": "1GiB"}, {}, "remove gpu_size"),
        ({"load_mode": "sync"}, {}, "did you mean 'async'"),
        ({"host_size": "1000TiB"}, {}, "of memory is available"),
        ({"address": "nonsense"}, {}, "must be unix:///PATH or HOST:PORT"),
    ],
)
def test_a_wrong_setting_is_refused(start, options, arguments, hint):
    with pytest.raises(ucm.UCMError, match=hint):
        start(options=options, **arguments)


@pytest.mark.parametrize(
    ("options", "is_caching", "hint"),
    [({}, False, "--enable-prefix-caching"), ({"load_mode": "layerwise"}, True, "use load_mode 'auto'")],
)
def test_what_a_recurrent_state_rules_out_is_refused(start, checkpoint, options, is_caching, hint):
    folder, _ = checkpoint("lfm2", full_attn_idxs=range(1, 2), conv_dim=128, block_dim=128)
    with pytest.raises(ucm.InvalidArgumentError, match=hint):
        start(folder, options, enable_prefix_caching=is_caching)


def test_ucm_twice_in_a_multiconnector_is_refused(start, lasting_daemon):
    members = [transfer_config(address=lasting_daemon.address)] * 2
    with pytest.raises(ucm.InvalidArgumentError, match="list UCM once"):
        start(kv_transfer_config=transfer_config(connectors=members) | {"kv_connector": "MultiConnector"})


def test_an_unknown_layout_is_refused():
    with pytest.raises(ucm.UnsupportedModelError, match="does not know the KV layout"):
        pages._as_pages("layer", torch.zeros(2, 8, 16, 2, 32), blocks=8)


@pytest.mark.parametrize("version", ["0.31.2", "0.34.0", "0.330.0"])
def test_another_version_is_refused(monkeypatch, version):
    monkeypatch.setattr(vllm, "__version__", version)
    with pytest.raises(ucm.InvalidArgumentError, match=r"Install vllm==0\.33"):
        _ = importlib.import_module("ucm.connectors.vllm").UCMConnector
