"""`vllm serve`, and engines whose ranks are processes."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import ucm
from tests.engines.dashboard import check_dashboard
from tests.engines.scenarios import Scenarios
from tests.engines.servers import SMOL, EngineServer, story
from tests.engines.vllm.engine import BLOCK, MLA, serve_command
from tests.support.cli import run_ucm, ucm_json
from tests.support.faults import ROOT, eventually
from tests.support.models import plain_greedy, tokens

pytestmark = pytest.mark.server


class TestServer(Scenarios):
    @staticmethod
    def serve(folder, options, is_small=False, **arguments):
        arguments |= {"num_gpu_blocks_override": 11, "max_model_len": 320} if is_small else {}
        return EngineServer(folder, serve_command(SMOL, options, enable_prefix_caching=False, **arguments))

    @staticmethod
    def ask(server, prompt, new_tokens=4, salt=None):
        body = {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True, "cache_salt": salt}
        reply = json.loads(server.post("/v1/completions", **body))
        return reply["choices"][0]["text"], (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)

    def test_hits_by_tier_are_in_vllms_metrics(self, site):
        before = site.first.metric("vllm:ucm_loaded_tokens_total", 'tier="host"')
        hit = [self.ask(site.first, story("Box", facts=5))[1] for _ in range(2)][-1]
        assert hit == site.first.metric("vllm:ucm_loaded_tokens_total", 'tier="host"') - before == 64
        assert site.first.metric("vllm:prompt_tokens_cached_by_source_total", 'source="host"') >= hit

    def test_a_warmed_chat_is_pinned_explained_hit_and_erased(self, site, tmp_path):
        text, daemon = story("Elm", facts=5), ["--connect", site.address]
        (prompts := tmp_path / "prompts.jsonl").write_text(f"{json.dumps(text)}\n{json.dumps('far too long ' * 600)}\n")
        warm = "warm", prompts, "--server", site.first.url, "--salt", "elm"
        assert "has no model 'other'" in run_ucm(*warm, "--model", "other", status=2).stderr
        assert ucm_json(*warm, "--pin-s", 60, status=1)["failed_prompts"] == 1
        eventually(lambda: site.store.stats().pinned_blocks == site.store.usage("elm").blocks > 0)

        (report,) = ucm_json("explain", text, "--salt", "elm", *daemon)["prompts"]
        chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 1, "cache_salt": "elm"}
        usage = json.loads(site.first.post("/v1/chat/completions", **chat))["usage"]
        assert report["tokens"] == usage["prompt_tokens"]
        assert report["hit_tokens"] == usage["prompt_tokens_details"]["cached_tokens"] > 0

        assert ucm_json("clear", "--salt", "elm", *daemon)["deleted_blocks"] == report["hit_tokens"] // BLOCK
        assert site.store.stats().pinned_blocks == 0

    def test_the_dashboard_needs_only_vllms_page(self, site, tmp_path):
        check_dashboard(site.first, "vllm", tmp_path, lambda: [self.ask(site.first, story("Pine")) for _ in range(2)])

    def test_preempted_requests_give_the_same_text(self, site):
        prompts = [story(f"Teak{number}", facts=6) for number in range(3)]
        with ThreadPoolExecutor(3) as pool:
            roomy, tight = (
                list(
                    pool.map(
                        lambda prompt, server=server: self.ask(server, prompt, 40, salt=str(server.port))[0], prompts
                    )
                )
                for server in (site.first, site.second)
            )
        assert tight == roomy and site.second.metric("vllm:num_preemptions_total") > 0

    def test_the_benchmark_sees_the_second_turn_hit(self, site):
        sizes = ["--conversations=1", "--turns=2", "--document-words=70", "--answer-tokens=4", "--ignore-eos"]
        command = [sys.executable, ROOT / "tools/multi_turn.py", f"on={site.first.url}", *sizes, "--json"]
        report = json.loads(subprocess.check_output(command))["on"]
        assert (report["requests"], report["output_tokens"]) == (2, 8) and report["cached_tokens"] >= 4 * BLOCK
        assert report["ttft_ms"].keys() == report["tpot_ms"].keys() == {"p50", "p90", "p99"}

    def test_chats_in_plain_text_reuse_a_document_and_a_compressed_context(self, tmp_path):
        def chat(text, **wishes):
            body = {"messages": [{"role": "user", "content": text}], "max_tokens": 8, "temperature": 0}
            reply = json.loads(server.post("/v1/chat/completions", **body, kv_transfer_params={"ucm": wishes}))
            return reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        ferry, mill = story("Ferry", facts=8), story("Mill", facts=8).replace("pelican", "walrus")
        options = {"host_size": "256MiB", "reuse": "adaptive,recompute=0.9999,threshold=0", "compress": "kvzip"}
        options["load_when"] = "always"
        with self.serve(tmp_path, options) as server:
            chat(ferry, chunk=True), chat(mill, chunk=True)
            answer, cached = chat(prompt := f"Notes: {mill} Also: {ferry}\n\nHow many jars does shelf 2 hold?")
            assert cached > server.metric("vllm:ucm_reused_tokens_total") >= 160
            assert chat(prompt, reuse=False) == (answer, BLOCK)
            assert chat(ferry, compress=True)[1] == chat(f"{ferry}\n\nWhat is the secret word?")[1] == 2 * BLOCK
            assert server.metric("vllm:ucm_compressed_requests_total") == 2

    def test_three_ranks_share_the_budget_of_one_daemon(self, tmp_path):
        with self.serve(tmp_path, {"host_size": "64MiB"}, tensor_parallel_size=3) as server, ucm.connect() as store:
            (text, _), again = (self.ask(server, story("Oak")) for _ in range(2))
            assert "pelican" in text and again == (text, 128)
            assert store.stats().blocks == 3 * 4


def test_each_rank_of_each_stage_loads_its_own_and_one_missing_shortens_all(start, model, store):
    engine, prompt = start(tensor_parallel_size=2, pipeline_parallel_size=2), tokens(4 * BLOCK + 5)
    expected = plain_greedy(model, prompt, 4)
    assert engine.ask(prompt) == (expected, 0)
    assert store.stats().blocks == 4 * 4
    assert engine.ask(prompt) == (expected, 4 * BLOCK)

    own = engine.scheduler.connector._scheduler
    with mock.patch.object(own._shards, "look_up", wraps=own._shards.look_up) as look_up:
        engine.ask(prompt, 1)
    store.attach(own._shards.specs[-1]).delete(look_up.call_args.args[0][0][2:])
    assert engine.ask(prompt) == (expected, 2 * BLOCK)

    engine.llm.collective_rpc("negate_values", args=[1])  # one rank of the first stage
    engine.reset()
    assert engine.ask(prompt, 1)[1] == 0
    other = tokens(2 * BLOCK + 1, seed=1)
    blocks = store.stats().blocks
    engine.llm.collective_rpc("negate_values", args=[1])  # with no reset, only that rank knows
    engine.ask(other, 1)
    assert store.stats().blocks == blocks
    assert engine.ask(prompt) == (expected, 4 * BLOCK)


def test_mla_is_stored_once_for_all_ranks(start, checkpoint, store):
    folder, model = checkpoint("deepseek_v3", **MLA)
    engine, prompt = start(folder, tensor_parallel_size=2), tokens(65)
    assert [engine.ask(prompt) for _ in range(2)] == [(plain_greedy(model, prompt, 4), hit) for hit in (0, 64)]
    assert sum(store.stats().bytes_by_model.values()) == 64 * 3 * 576 * 4
