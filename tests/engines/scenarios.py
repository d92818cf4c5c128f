"""What each engine's server must do with a real model. An engine's tests inherit these, and give `serve` and `ask`."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import ucm
from tests.engines.servers import story
from tests.support.cli import ucm_json
from tests.support.daemon import process_behind
from tests.support.faults import eventually, flip_bit
from tests.support.servers import succeeds
from ucm.base.settings import read_settings
from ucm.daemon.client.launch import address_for
from ucm.storage_backends.nvme.folder import Folder, identify
from ucm.storage_backends.nvme.region import regions_in
from ucm.storage_backends.nvme.scan import scan

SOUND, DAMAGED = story("Oak"), story("Elm", facts=20)


def damage_a_block(folder):
    """The fourth block of the largest segment, in its second layer."""
    store_id = identify(folder).store_id
    found = [(header.segment, region) for region in regions_in(folder) for header, _ in scan(region, store_id, {})]
    segment, region = max(found, key=lambda pair: pair[0].count)
    flip_bit(region.path, segment.cells_offset + segment.layer_bytes + 3 * segment.layer_bytes // segment.count + 9)


@pytest.mark.server
class Scenarios:
    @staticmethod
    def serve(folder, options, is_small=False):
        raise NotImplementedError

    @staticmethod
    def ask(server, prompt, new_tokens=4, salt=None):
        """The text, and how many of the prompt's tokens came from the store."""
        raise NotImplementedError

    @pytest.fixture(scope="class")
    @classmethod
    def site(cls, tmp_path_factory):
        """A server that was restarted on a damaged folder, and another that was given its daemon's address."""
        home = tmp_path_factory.mktemp("site")
        sizes = {"host_size": "256MiB", "disk_path": str(home / "store"), "disk_size": "1GiB"}
        address = address_for(read_settings(sizes))
        with cls.serve(home, sizes) as server, ucm.connect(str(address)) as store:
            cold = {prompt: cls.ask(server, prompt) for prompt in (SOUND, DAMAGED)}
            eventually(lambda: store.stats().blocks >= 12)
        eventually(
            lambda: succeeds(lambda: Folder(home / "store", None).release())
        )  # the daemon ends with its last client
        damage_a_block(home / "store")
        with contextlib.ExitStack() as running:
            first = running.enter_context(cls.serve(home, sizes))
            second = running.enter_context(cls.serve(home, {"address": str(address)}, is_small=True))
            store = running.enter_context(ucm.connect(str(address)))
            yield SimpleNamespace(first=first, second=second, store=store, address=address, cold=cold)

    def test_a_restarted_server_reuses_the_prefix_from_disk(self, site):
        text, cold_hit = site.cold[SOUND]
        assert "pelican" in text and cold_hit == 0
        assert self.ask(site.first, SOUND) == (text, 128)
        assert site.store.stats().counters["loaded_tokens_disk"] == 128

    def test_a_damaged_block_changes_no_output_and_is_saved_again(self, site):
        text = site.cold[DAMAGED][0]
        assert self.ask(site.first, DAMAGED)[0] == text
        assert site.store.stats().counters["damaged_blocks"] == 1
        eventually(lambda: site.store.stats().unreachable_bytes == 0)
        assert self.ask(site.second, DAMAGED) == (text, 256)

    def test_two_servers_share_one_daemon_but_salts_do_not(self, site):
        prompt, blocks = story("Ash"), site.store.stats().blocks
        text, cold_hit = self.ask(site.first, prompt, salt="a")
        eventually(lambda: site.store.stats().blocks >= blocks + 4)
        answers = [self.ask(site.second, prompt, salt=salt) for salt in ("b", None, "a")]
        assert (cold_hit, answers) == (0, [(text, 0), (text, 0), (text, 128)])

    def test_a_salts_blocks_are_counted_explained_and_erased(self, site):
        def missed():
            return site.store.stats().counters["missed_tokens_never_seen"]

        prompt, before = story("Oak"), missed()
        for salt in ("oak", "elder"):
            self.ask(site.first, prompt, salt=salt)
            eventually(lambda salt=salt: site.store.usage(salt).blocks == 4)
        eventually(lambda: missed() == before + 2 * 128)
        (report,) = ucm_json("explain", prompt, "--salt", "oak", "--connect", site.address)["prompts"]
        assert report["hit_tokens"] == 128
        assert site.store.usage("oak").ownerless_bytes == 0 and site.store.clear(salt="oak") == 4
        assert [self.ask(site.second, prompt, salt=salt)[1] for salt in ("oak", "elder")] == [0, 128]

    def test_no_request_fails_when_the_daemon_is_killed_under_load(self, site):
        prompts = [story(f"Fir{number}", facts=6) for number in range(4)]
        expected = [self.ask(site.first, prompt)[0] for prompt in prompts]
        with ThreadPoolExecutor(3) as pool:
            asked = [pool.submit(self.ask, site.second, prompt) for prompt in prompts * 3]
            asked[0].result()
            os.kill(killed := process_behind(site.address), signal.SIGKILL)
            assert [each.result()[0] for each in asked] == expected * 3

        eventually(lambda: succeeds(lambda: process_behind(site.address) != killed))  # the first server starts another
        numbers = iter(range(1000))

        def is_shared_again():
            prompt = story(f"Yew{next(numbers)}", facts=6)
            self.ask(site.first, prompt, 8)
            return self.ask(site.second, prompt)[1] > 0

        eventually(is_shared_again)
