"""SGLang's own server, with the backend under its HiCache."""

import json

import huggingface_hub

from tests.engines.dashboard import check_dashboard
from tests.engines.scenarios import Scenarios
from tests.engines.servers import SMOL, EngineServer, story
from tests.support.faults import eventually
from tests.support.servers import succeeds

BACKEND = {"backend_name": "ucm", "module_path": "ucm.connectors.sglang", "class_name": "UCMStorage"}
_FLAGS = """
    --device cpu --dtype float32 --attention-backend torch_native --sampling-backend pytorch --grammar-backend none
    --context-length 1024 --max-total-tokens 2048 --max-running-requests 4 --page-size 32 --disable-overlap-schedule
    --skip-server-warmup --enable-metrics --enable-hierarchical-cache --hicache-io-backend direct
    --hicache-ratio 2 --hicache-storage-prefetch-policy wait_complete
"""


def launch(folder, model, *flags):
    return EngineServer(folder, ["sglang.launch_server", "--model-path", model, *_FLAGS.split(), *flags])


def extra_config(options):
    return json.dumps(BACKEND | {"prefetch_threshold": 32} | options)


def generate(server, new_tokens=4, **body):
    sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    reply = json.loads(server.post("/generate", sampling_params=sampling, **body))
    return reply, (reply["meta_info"].get("cached_tokens_details") or {}).get("storage", 0)


class TestServer(Scenarios):
    @staticmethod
    def serve(folder, options, is_small=False):
        # Given the hub's name, SGLang asks again and again for files that the model does not have.
        model = huggingface_hub.snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
        backend = ["--hicache-storage-backend", "dynamic", "--hicache-storage-backend-extra-config"]
        return launch(folder, model, "--hicache-mem-layout", "page_first_direct", *backend, extra_config(options))

    @staticmethod
    def ask(server, prompt, new_tokens=4, salt=None):
        reply, hit = generate(server, new_tokens, text=prompt, cache_salt=salt)
        return reply["text"], hit

    def test_the_dashboard_needs_only_sglangs_page(self, site, tmp_path):
        def hit():
            eventually(lambda: succeeds(lambda: site.first.post("/flush_cache")))
            return self.ask(site.first, story("Pine"))[1]

        check_dashboard(site.first, "sglang", tmp_path, lambda: eventually(hit))

    def test_transfers_show_in_sglangs_metrics(self, site):
        self.ask(site.first, story("Box"))
        eventually(lambda: site.first.metric("sglang:backup_pgs_sum") >= 4)
