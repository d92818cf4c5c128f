"""One real server with two ranks, whose weights keep changing. transformers says what each answer must be."""

import base64
import copy
import json
import pickle  # noqa: TID251 (SGLang takes tensors in no other form; nothing is unpickled here)
import shutil
import urllib.error
import urllib.request

import pytest
import torch
from sglang.srt.mem_cache.utils import get_hash_str

import ucm
from tests.engines.sglang.router import pages_found
from tests.engines.sglang.test_server import extra_config, generate, launch
from tests.support.daemon import Daemon
from tests.support.faults import eventually
from tests.support.models import plain_greedy, tiny_model, tokens
from tests.support.servers import succeeds

pytestmark = pytest.mark.server

_SIZES = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 128}  # which SGLang need not pad on a CPU
FIRST, SECOND = (tiny_model("llama", seed, **_SIZES) for seed in range(2))
PROMPT, OTHER_PROMPT = tokens(133), tokens(133, 1)
HIT = 128  # tokens in whole pages
_ADMIN_KEY = "for-the-tests"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Site:
    def __init__(self, folder, server, daemon, store, ranks=2):
        self.folder, self.server, self.daemon, self.store, self.ranks = folder, server, daemon, store, ranks

    def call(self, path, method="POST", **body):
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {_ADMIN_KEY}"}
        _DIRECT.open(urllib.request.Request(self.server.url + path, json.dumps(body).encode(), headers, method=method))

    def attach(self, address, **options):
        options = extra_config({"address": address, **options})
        backend = {"hicache_storage_backend": "dynamic", "hicache_storage_backend_extra_config_json": options}
        self.call("/hicache/storage-backend", "PUT", **backend)

    def detach(self):
        self.flush()
        self.call("/hicache/storage-backend", "DELETE")

    def flush(self):
        """SGLang refuses while a save is under way."""
        eventually(lambda: succeeds(lambda: self.call("/flush_cache")))

    def load(self, name, **options):
        self.call("/update_weights_from_disk", model_path=str(self.folder / name), **options)

    def send(self, tensors, **options):
        payload = base64.b64encode(pickle.dumps([(name, each.clone()) for name, each in tensors.items()])).decode()
        self.call("/begin_weight_update")
        self.call("/update_weights_from_tensor", serialized_named_tensors=[payload] * self.ranks, **options)
        self.call("/end_weight_update")

    def ask(self, prompt):
        return generate(self.server, input_ids=prompt)

    def pages_for_a_router(self, prompt):
        hashes = [None]
        for start in range(0, HIT, 32):
            hashes.append(get_hash_str(prompt[start : start + 32], hashes[-1]))
        return pages_found(self.daemon.address, json.loads(self.server.get("/get_hicache_l3_cache_layout")), hashes[1:])

    def hits(self, model, *prompts):
        """Tokens from the store, for prompts that must be answered as by `model`. Each is followed by a flush."""
        found = []
        for prompt in prompts:
            reply, hit = self.ask(prompt)
            assert reply["output_ids"] == plain_greedy(model, prompt, 4)
            found.append(hit)
            self.flush()
        return found


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    """Before UCM is attached, the server has computed KV, got other weights with no flush, and lost its files."""
    folder = tmp_path_factory.mktemp("updates")
    for name, model in {"first": FIRST, "second": SECOND, "started": SECOND}.items():
        model.save_pretrained(folder / name)
    flags = ["--tp-size", 2, "--skip-tokenizer-init", "--hicache-mem-layout", "layer_first"]
    with (
        Daemon(tmp_path_factory.mktemp("d"), host_size="64MiB") as daemon,
        launch(folder, folder / "started", *flags, "--admin-api-key", _ADMIN_KEY) as server,
        ucm.connect(daemon.address) as store,
    ):
        site = Site(folder, server, daemon, store)
        site.ask(PROMPT)
        site.send(FIRST.state_dict(), flush_cache=False)
        shutil.rmtree(folder / "started")
        eventually(lambda: succeeds(lambda: site.attach(daemon.address)))
        site.first_hits = site.hits(FIRST, PROMPT, PROMPT)
        yield site


@pytest.fixture
def site(started):
    """With the first weights, and only the prompt's pages in the store."""
    started.flush()
    started.load("first")
    started.store.clear()
    assert started.hits(FIRST, PROMPT) == [0]
    return started


def test_a_late_attach_names_the_weights_in_memory_and_keeps_no_earlier_kv(started):
    assert started.first_hits == [0, HIT]


def test_new_weights_miss_and_the_same_hit_by_any_route_or_path(site):
    site.load("second")
    assert site.hits(SECOND, PROMPT, PROMPT) == [0, HIT]
    site.send(FIRST.state_dict())
    assert site.hits(FIRST, PROMPT) == [HIT]
    shutil.copytree(site.folder / "second", site.folder / "moved")
    site.load("moved")
    assert site.hits(SECOND, PROMPT) == [HIT]


def test_a_change_in_one_ranks_weights_renames_the_pages_of_both(site):
    changed, name = copy.deepcopy(FIRST), "model.layers.0.mlp.down_proj.weight"
    with torch.no_grad():
        changed.get_parameter(name)[:, -8:] *= -3  # the second rank's columns
    site.send({name: changed.state_dict()[name]})
    assert site.hits(changed, PROMPT, PROMPT) == [0, HIT]
    assert site.store.stats().blocks == 2 * 2 * 4


def test_after_an_update_with_no_flush_nothing_is_loaded_or_saved_until_one(site):
    site.ask(PROMPT)
    site.send(SECOND.state_dict(), flush_cache=False)
    longer = PROMPT + OTHER_PROMPT
    site.ask(longer)  # on the old weights' KV
    site.send(FIRST.state_dict(), flush_cache=False)
    site.ask(longer + PROMPT)  # on KV of both
    site.flush()
    assert site.store.stats().blocks == 2 * 4
    assert site.hits(FIRST, longer) == [HIT]
    assert "skipped_blocks_old_kv is" in site.server.log()


def test_no_flush_is_needed_if_sglang_holds_no_kv_or_the_weights_are_the_same(site):
    site.ask(OTHER_PROMPT)
    site.load("first", flush_cache=False)
    assert site.hits(FIRST, PROMPT) == [HIT]
    site.send(SECOND.state_dict(), flush_cache=False)
    assert site.hits(SECOND, PROMPT, PROMPT) == [0, HIT]


def test_kv_from_the_middle_of_an_update_is_never_saved(site):
    site.call("/begin_weight_update")
    assert site.ask(OTHER_PROMPT)[1] == site.ask(PROMPT)[1] == 0
    site.call("/end_weight_update")
    site.ask(PROMPT + OTHER_PROMPT)
    site.flush()
    assert site.store.stats().blocks == 2 * 4
    assert site.hits(FIRST, PROMPT) == [HIT]


def test_an_update_is_noticed_while_detached(site):
    site.detach()
    site.send(SECOND.state_dict())
    site.attach(site.daemon.address)
    assert site.hits(SECOND, PROMPT, PROMPT) == [0, HIT]


def test_a_failed_update_does_not_end_the_hits(site):
    (site.folder / "empty").mkdir()
    with pytest.raises(urllib.error.HTTPError):
        site.load("empty")
    assert site.hits(FIRST, PROMPT, PROMPT)[1] == HIT


def test_weights_that_are_lost_with_no_update_save_nothing(site):
    site.call("/weights_checker", action="reset_tensors")
    site.ask(OTHER_PROMPT)
    site.flush()
    assert site.store.stats().blocks == 2 * 4


def test_a_clear_takes_only_the_pages_of_the_weights_in_use(site):
    site.load("second")
    site.hits(SECOND, PROMPT)
    site.call("/hicache/storage-backend/clear")
    assert site.hits(SECOND, PROMPT) == [0]
    site.load("first")
    assert site.hits(FIRST, PROMPT) == [HIT]


def test_a_router_finds_the_pages_of_the_weights_in_use(site):
    assert [site.pages_for_a_router(prompt) for prompt in (PROMPT, OTHER_PROMPT)] == [4, 0]
    site.load("second")
    eventually(lambda: json.loads(site.server.get("/get_hicache_l3_cache_layout"))["enabled"])
    assert site.pages_for_a_router(PROMPT) == 0


@pytest.fixture
def single(site):
    """A server with one rank, which shares with the two."""
    sharing = extra_config({"address": site.daemon.address, "tp_lcm_size": 4})
    flags = ["--skip-tokenizer-init", "--hicache-mem-layout", "layer_first", "--hicache-storage-backend", "dynamic"]
    site.detach()
    site.attach(site.daemon.address, tp_lcm_size=2)
    with launch(
        site.folder, site.folder / "first", *flags, "--hicache-storage-backend-extra-config", sharing
    ) as server:
        yield Site(site.folder, server, site.daemon, site.store, ranks=1)
    site.detach()
    site.attach(site.daemon.address)


def test_one_rank_and_two_share_the_pages_of_the_same_weights_and_no_others(site, single):
    assert site.hits(FIRST, PROMPT) == [0]  # those from before are not in slices
    assert single.pages_for_a_router(PROMPT) == 4
    assert single.hits(FIRST, PROMPT, OTHER_PROMPT) == [HIT, 0]
    assert site.hits(FIRST, OTHER_PROMPT) == [HIT]

    changed, name = copy.deepcopy(FIRST), "model.layers.0.mlp.down_proj.weight"
    with torch.no_grad():
        changed.get_parameter(name)[:, -8:] *= -3  # the second rank's columns
    site.send({name: changed.state_dict()[name]})
    assert site.hits(changed, PROMPT) == [0]
    single.send({name: changed.state_dict()[name]})
    assert single.hits(changed, PROMPT, OTHER_PROMPT) == [HIT, 0]


@pytest.fixture
def small_daemon(site, start_daemon):
    daemon = start_daemon(disk_size="16MiB", host_size="2MiB")
    site.detach()
    site.attach(daemon.address)
    yield daemon
    site.detach()
    site.attach(site.daemon.address)


def test_pages_know_their_parents_with_no_option_for_it(site, small_daemon):
    site.ask(PROMPT)
    with ucm.connect(small_daemon.address) as store:
        eventually(lambda: store.stats().blocks == 2 * 4)
        store.clear()
        site.ask(PROMPT + OTHER_PROMPT)  # saves only what follows the pages that SGLang still holds
        site.flush()
        assert store.stats().unreachable_bytes > 0


def test_pages_that_a_failed_clear_left_never_hit_again(site, small_daemon):
    third = tiny_model("llama", 2, **_SIZES)
    site.send(third.state_dict())
    site.hits(third, PROMPT)
    with ucm.connect(small_daemon.address) as store:
        store.flush()
    small_daemon.kill()
    site.call("/hicache/storage-backend/clear")
    small_daemon.start()
    site.detach()
    site.attach(small_daemon.address)
    with ucm.connect(small_daemon.address) as store:
        assert store.stats().blocks == 2 * 4
    assert site.hits(third, PROMPT, PROMPT) == [0, HIT]
