"""SGLang's own server, with the backend under its HiCache."""

import json

import huggingface_hub
import pytest

import ucm
from tests.engines.scenarios import Scenarios
from tests.engines.servers import SMOL, EngineServer, story
from tests.support.faults import eventually
from tests.support.models import plain_greedy, tiny_model, tokens
from tests.support.servers import succeeds

BACKEND = {"backend_name": "ucm", "module_path": "ucm.connectors.sglang", "class_name": "UCMStorage"}
_FLAGS = """
    --device cpu --dtype float32 --attention-backend torch_native --sampling-backend pytorch --grammar-backend none
    --context-length 1024 --max-total-tokens 2048 --max-running-requests 4 --page-size 32 --disable-overlap-schedule
    --skip-server-warmup --enable-metrics --enable-hierarchical-cache --hicache-io-backend direct
    --hicache-ratio 2 --hicache-storage-backend dynamic --hicache-storage-prefetch-policy wait_complete
"""


def launch(folder, model, options, *flags):
    extra = BACKEND | {"hicache_storage_pass_prefix_keys": True, "prefetch_threshold": 32} | options
    command = ["sglang.launch_server", "--model-path", model, *_FLAGS.split(), *flags]
    return EngineServer(folder, [*command, "--hicache-storage-backend-extra-config", json.dumps(extra)])


def generate(server, new_tokens=4, **body):
    sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    reply = json.loads(server.post("/generate", sampling_params=sampling, **body))
    return reply, (reply["meta_info"].get("cached_tokens_details") or {}).get("storage", 0)


class TestServer(Scenarios):
    @staticmethod
    def serve(folder, options, is_small=False):
        # Given the hub's name, SGLang asks again and again for files that the model does not have.
        model = huggingface_hub.snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
        return launch(folder, model, options, "--hicache-mem-layout", "page_first_direct")

    @staticmethod
    def ask(server, prompt, new_tokens=4, salt=None):
        reply, hit = generate(server, new_tokens, text=prompt, cache_salt=salt)
        return reply["text"], hit

    def test_transfers_show_in_sglangs_metrics(self, site):
        self.ask(site.first, story("Box"))
        eventually(lambda: site.first.metric("sglang:backup_pgs_sum") >= 4)


@pytest.mark.server
def test_two_ranks_restore_their_own_and_new_weights_miss(tmp_path, start_daemon):
    shape = {"hidden_size": 128, "head_dim": 32}
    models = [tiny_model("llama", seed, **shape) for seed in range(2)]
    for number, model in enumerate(models):
        model.save_pretrained(tmp_path / str(number))
    daemon, prompt = start_daemon(host_size="64MiB"), tokens(133)
    flags = ["--tp-size", 2, "--skip-tokenizer-init", "--hicache-mem-layout", "layer_first"]
    with (
        launch(tmp_path, tmp_path / "0", {"address": daemon.address}, *flags) as server,
        ucm.connect(daemon.address) as store,
    ):

        def answers_twice(model):
            blocks, answers = store.stats().blocks, []
            for _ in range(2):
                reply, hit = generate(server, input_ids=prompt)
                answers.append((reply["output_ids"], hit))
                eventually(lambda: store.stats().blocks >= blocks + 2 * 4)
                eventually(lambda: succeeds(lambda: server.post("/flush_cache")))
            return answers == [(plain_greedy(model, prompt, 4), hit) for hit in (0, 128)]

        assert answers_twice(models[0])
        server.post("/update_weights_from_disk", model_path=str(tmp_path / "1"))
        assert answers_twice(models[1])
        server.post("/hicache/storage-backend/clear")
        assert store.stats().blocks == 0
