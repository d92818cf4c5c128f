"""Real servers with no host pool, one for each kind of state. transformers says what each answer must be."""

import contextlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import ucm
from tests.engines.scenarios import damage_a_block
from tests.engines.servers import EngineServer
from tests.support.daemon import Daemon
from tests.support.faults import eventually
from tests.support.models import plain_greedy, tiny_model, tokens
from tests.support.servers import succeeds
from ucm.store.explanation import explain, hit_tokens

PROMPT, OTHER_PROMPT = tokens(133), tokens(133, 1)
HIT = 128  # tokens in whole pages, and in the first chunk
SLOTS = 512
_FLAGS = f"""
    --device cpu --dtype float32 --attention-backend torch_native --sampling-backend pytorch --grammar-backend none
    --context-length 1024 --max-total-tokens {SLOTS} --max-running-requests 4 --chunked-prefill-size {HIT}
    --skip-server-warmup --skip-tokenizer-init
    --enable-unified-cache-external-linker --unified-cache-external-linker-backend dynamic
"""
_SHAPE = {"hidden_size": 128, "head_dim": 32}


class Site:
    def __init__(self, folder, model, flags, ranks, daemon, store):
        self.folder, self.model, self.ranks, self.daemon, self.store = folder, model, ranks, daemon, store
        model.save_pretrained(folder / "model")
        self._command = ["sglang.launch_server", "--model-path", folder / "model", "--tp-size", ranks]
        self._command += [*_FLAGS.split(), *flags.split(), "--unified-cache-external-linker-config"]
        self.server, self._caller = None, ThreadPoolExecutor(1)

    def launch(self, linker="GatedLinker", module="tests.engines.sglang.gated_linker"):
        options = {"address": self.daemon.address, "network_timeout_s": 5, "fetch_wait_s": 60}
        config = json.dumps({"linker": linker, "linker_module_path": module, "linker_extra_config": options})
        # With no room set aside for answers, SGLang admits requests that it must retract later.
        environment = {"GATES": str(self.folder), "SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": "1"}
        return EngineServer(self.folder, [*self._command, config], **environment)

    def send(self, prompts, new_tokens=4, server=None, **body):
        sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        return json.loads(
            (server or self.server).post("/generate", input_ids=prompts, sampling_params=sampling, **body)
        )

    def ask(self, *prompts, new_tokens=4, model=None, **options):
        """What SGLang says of each answer, which must be the right one."""
        replies = self.send(prompts, new_tokens, **options)
        for prompt, reply in zip(prompts, replies, strict=True):
            assert reply["output_ids"] == plain_greedy(model or self.model, prompt, new_tokens), reply["meta_info"]
        return [reply["meta_info"] for reply in replies]

    def hits(self, *prompts, **options):
        """Tokens from the store. The prompts are sent together, and followed by a flush."""
        found = [(each.get("cached_tokens_details") or {}).get("host", 0) for each in self.ask(*prompts, **options)]
        self.flush(options.get("server"))
        return found

    def flush(self, server=None):
        """It waits for the saves."""
        eventually(lambda: succeeds(lambda: (server or self.server).post("/flush_cache")))

    @contextlib.contextmanager
    def stopped_at(self, name, call):
        """Makes the call, and runs the block while all ranks stand at that gate."""
        (gate := self.folder / name).mkdir()
        future = self._caller.submit(call)
        try:
            eventually(lambda: len(list(gate.iterdir())) == self.ranks or future.done())
            assert not future.done(), future.result()
            yield future
        finally:
            shutil.rmtree(gate)

    @contextlib.contextmanager
    def saves_stuck(self):
        (gate := self.folder / "stuck").mkdir()
        try:
            yield
        finally:
            gate.rmdir()

    @contextlib.contextmanager
    def awaiting_the_daemons_return(self):
        returns = self.server.log().count(" is back")
        yield
        eventually(lambda: self.server.log().count(" is back") >= returns + self.ranks)
        eventually(lambda: "host" in self.store.stats().tiers)

    def restart_daemon(self, meanwhile=lambda folder: None):
        with self.awaiting_the_daemons_return():
            self.daemon.kill()
            meanwhile(self.daemon.folder)
            self.daemon.start()

    def check_that_the_device_is_free(self):
        """SGLang can run this prompt only if no save keeps a lock on its pages."""
        self.ask(tokens(SLOTS - 24, 99), new_tokens=1)

    def check_that_nothing_is_held(self):
        self.check_that_the_device_is_free()
        self.flush()
        self.store.flush()
        eventually(lambda: self.store.stats().pinned_blocks == 0)


@pytest.mark.server
class Scenarios:
    flags = "--page-size 8 --disable-overlap-schedule"
    tree = "hybrid_swa=False hybrid_ssm=False"  # in SGLang's log
    ranks = 1

    @pytest.fixture(scope="class")
    @classmethod
    def started(cls, tmp_path_factory):
        with (
            Daemon(tmp_path_factory.mktemp("d"), host_size="8MiB", disk_size="64MiB") as daemon,
            ucm.connect(daemon.address) as store,
        ):
            site = Site(tmp_path_factory.mktemp("linked"), cls.model(), cls.flags, cls.ranks, daemon, store)
            with site.launch() as site.server:
                assert cls.tree in site.server.log()
                yield site
                assert "Traceback" not in site.server.log().partition("ready to roll")[2], site.server.log()

    @pytest.fixture
    def site(self, started):
        """With only the prompt's pages in the store."""
        started.flush()
        started.store.clear()
        assert started.hits(PROMPT) == [0]
        yield started
        started.check_that_nothing_is_held()

    def test_a_batch_hits_as_far_as_each_prompt_is_stored(self, site):
        assert site.hits(OTHER_PROMPT) == [0]
        assert site.hits(PROMPT, OTHER_PROMPT[:HIT] + tokens(9, 2), tokens(40, 3)) == [HIT, HIT, 0]

    def test_a_hit_goes_on_from_what_the_device_has(self, site):
        longer = PROMPT[:HIT] + tokens(HIT + 5, 2)
        assert site.hits(longer) == [HIT]
        site.ask(longer[: HIT + 5])
        found = site.ask(longer)[0]["cached_tokens_details"]
        assert HIT <= found["device"] <= HIT + 5 and found["device"] + found["host"] == 2 * HIT

    def test_a_hit_on_disk_is_fetched_and_a_damaged_page_is_computed_and_saved_again(self, site):
        site.restart_daemon(shutil.rmtree)
        assert site.hits(PROMPT) == [0]
        site.store.flush()
        site.restart_daemon()
        assert site.store.stats().tiers["host"].blocks == 0
        assert site.hits(PROMPT) == [HIT]
        site.restart_daemon(damage_a_block)
        assert site.hits(PROMPT)[0] < HIT
        assert site.store.stats().counters["damaged_blocks"] == 1
        assert site.hits(PROMPT) == [HIT]

    def test_pages_that_are_lost_after_the_lookup_are_computed(self, site):
        with site.stopped_at("found", lambda: site.hits(PROMPT)) as hits:
            site.store.clear()
        assert hits.result() == [0]

    def test_a_load_outlasts_the_daemon_and_requests_go_on_without_one(self, site):
        with site.stopped_at("admitted", lambda: site.hits(PROMPT)) as hits:
            assert site.store.stats().pinned_blocks
            site.daemon.kill()
        assert (hits.result(), site.hits(PROMPT)) == ([HIT], [0])
        site.restart_daemon(shutil.rmtree)
        assert site.hits(PROMPT) + site.hits(PROMPT) == [0, HIT]

    def test_an_abort_in_mid_load_leaves_sound_pages(self, site):
        with site.stopped_at("admitted", lambda: site.send([PROMPT], 300, rid=["doomed"])) as reply:
            site.server.post("/abort_request", rid="doomed")
        assert reply.result()[0]["meta_info"]["finish_reason"]["type"] == "abort"
        site.ask(PROMPT)

    def test_an_abort_under_a_save_that_is_stuck_holds_up_no_other_request(self, site):
        with site.saves_stuck():
            with site.stopped_at("admitted", lambda: site.send([OTHER_PROMPT], 300, rid=["doomed"])) as reply:
                site.server.post("/abort_request", rid="doomed")
            assert reply.result()[0]["meta_info"]["finish_reason"]["type"] == "abort"
            site.check_that_the_device_is_free()

    def test_a_retraction_under_saves_that_are_stuck_fails_no_request(self, site):
        """The first request can end only with the pages of the second, which its save has locked."""
        with site.saves_stuck():
            answers = site.ask(tokens(127, 2), tokens(344, 3), new_tokens=48)
        assert any(answer["num_retractions"] for answer in answers)

    def test_a_request_that_is_retracted_in_mid_load_goes_on_from_the_store(self, site):
        with site.stopped_at("admitted", lambda: site.ask(PROMPT, new_tokens=12)) as answers:
            site.server.post("/pause_generation", mode="retract")
        site.flush()
        loaded = site.store.stats().counters["loaded_tokens_host"]
        site.server.post("/continue_generation")
        assert answers.result()[0]["num_retractions"] == 1
        assert site.store.stats().counters["loaded_tokens_host"] >= loaded + HIT


class TestTwoRanks(Scenarios):
    ranks = 2

    @staticmethod
    def model(seed=0):
        return tiny_model("llama", seed, **_SHAPE)

    def test_a_page_that_one_rank_loses_after_the_lookup_is_computed_on_both(self, site):
        assert site.hits(PROMPT, rid=["lost on the second rank"]) + site.hits(PROMPT) == [0, HIT]

    def test_new_weights_miss_and_their_pages_are_saved_only_after_a_flush(self, site):
        (other := self.model(seed=1)).save_pretrained(site.folder / "other")
        site.ask(PROMPT)
        site.server.post("/update_weights_from_disk", model_path=str(site.folder / "other"), flush_cache=False)
        site.send([PROMPT + OTHER_PROMPT])  # on top of the old weights' KV
        site.flush()
        assert site.hits(PROMPT + OTHER_PROMPT, model=other) + site.hits(PROMPT, model=other) == [0, HIT]
        site.server.post("/update_weights_from_disk", model_path=str(site.folder / "model"))
        assert site.hits(PROMPT) == [HIT]


class TestSlidingWindows(Scenarios):
    # With overlap scheduling. For this model, SGLang does not count a token as part of its own window.
    flags = '--page-size 8 --swa-full-tokens-ratio 1 --json-model-override-args {"sliding_window":48}'
    tree = "hybrid_swa=True"

    @staticmethod
    def model():
        hybrid = {"is_hybrid_swa": True, "hybrid_layer_pattern": [1, 0, 1], "sliding_window": 49}
        kinds = ["sliding_attention", "full_attention", "sliding_attention"]
        return tiny_model("cohere2", layer_types=kinds, hidden_size=128, **hybrid)

    def test_a_daemon_that_freezes_under_a_load_and_a_save_fails_no_request(self, site):
        with site.awaiting_the_daemons_return():
            with site.stopped_at("admitted", lambda: site.hits(PROMPT + tokens(40, 2))) as hits:
                site.daemon.freeze()
            hits.exception()
            eventually(lambda: site.server.log().count(" is skipped") > site.server.log().count(" is back"))
            site.daemon.thaw()
        assert hits.result() == [HIT]

    @pytest.mark.parametrize("label", ["cache_salt", "extra_key"])  # SGLang puts an adapter's id in the second
    def test_salts_and_adapters_share_nothing(self, site, label):
        assert [site.hits(PROMPT, **{label: text}) for text in "aba"] == [[0], [0], [HIT]]

    def test_a_salts_pages_are_explained_and_erased(self, site):
        site.hits(PROMPT, cache_salt="gone")
        recipe = site.store.runtime.recipes()[0]
        eventually(lambda: hit_tokens(explain(site.store.runtime, recipe, PROMPT, "gone")) >= HIT)
        assert site.store.usage("gone").ownerless_bytes == 0 < site.store.clear(salt="gone")
        assert site.hits(PROMPT, cache_salt="gone") + site.hits(PROMPT) == [0, HIT]

    def test_two_servers_keep_one_copy(self, site):
        blocks = site.store.stats().blocks
        with site.launch("UCMLinker", "ucm.connectors.sglang") as second:
            assert site.hits(PROMPT, server=second) == [HIT]
            assert site.store.stats().blocks == blocks
            assert site.hits(OTHER_PROMPT, server=second) + site.hits(OTHER_PROMPT) == [0, HIT]


class TestRecurrentState(Scenarios):
    flags = "--page-size 1 --disable-overlap-schedule --mamba-radix-cache-strategy no_buffer --max-mamba-cache-size 16"
    tree = "hybrid_ssm=True"

    @staticmethod
    def model():
        return tiny_model("lfm2", layer_types=["conv", "full_attention", "conv"], hidden_size=128)

    def test_saves_that_are_stuck_do_not_use_up_the_slots_for_states(self, site):
        with site.saves_stuck():
            site.ask(*(tokens(6, seed) for seed in range(2, 18)), new_tokens=2)
