"""UCM as one member of a MultiConnector."""

from dataclasses import dataclass

import pytest
from vllm.distributed.kv_transfer.kv_connector.v1 import base

from tests.engines.vllm.engine import BLOCK, greedy, transfer_config
from tests.support.models import plain_greedy, tokens

PROMPT = tokens(4 * BLOCK + 5)


@dataclass
class Pages(base.KVConnectorMetadata):
    failed: set


class Greeting(base.KVConnectorHandshakeMetadata):
    pass


class Neighbour(base.KVConnectorBase_V1, base.SupportsHMA):
    """Has a handshake, as NIXL does. For a request from a prefill server, it promises two blocks and then fails."""

    def get_handshake_metadata(self):
        return Greeting()

    def set_xfer_handshake_metadata_pp_aware(self, metadata):
        self.greetings, self.failed, self.loads = list(metadata.values()), set(), 0

    def get_num_new_matched_tokens(self, request, _):
        return 2 * BLOCK * bool((request.kv_transfer_params or {}).get("do_remote_prefill")), False

    def update_state_after_alloc(self, request, blocks, count):
        if count:
            self.failed, self.loads = set(blocks.get_block_ids()[0][:2]), self.loads + 1

    def build_connector_meta(self, _):
        pages, self.failed = Pages(self.failed), set()
        return pages

    def get_block_ids_with_load_errors(self):
        return self._get_connector_metadata().failed

    def request_finished_all_groups(self, *_):
        return False, None

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = lambda *_, **__: None


NEIGHBOUR = {"kv_connector": "Neighbour", "kv_role": "kv_both", "kv_connector_module_path": __name__}


def multi(*members):
    return transfer_config(connectors=members) | {"kv_connector": "MultiConnector"}


@pytest.mark.parametrize("place", [0, 1])
def test_a_neighbour_keeps_its_handshake_and_its_requests(start, model, lose_blocks, lasting_daemon, place):
    members = [NEIGHBOUR]
    members.insert(place, transfer_config(address=lasting_daemon.address, load_mode="async"))
    engine = start(kv_transfer_config=multi(*members))
    neighbour, expected = engine.scheduler.connector._connectors[1 - place], plain_greedy(model, PROMPT, 4)
    assert [type(each) for each in neighbour.greetings] == [Greeting]

    sampling = greedy(4)
    sampling.extra_args = {"kv_transfer_params": {"do_remote_prefill": True}}
    assert engine.ask(PROMPT, sampling=sampling)[0] == expected
    assert engine.ask(PROMPT) == (expected, 4 * BLOCK)  # nothing was saved from the step with the failed load
    assert engine.ask(PROMPT, sampling=sampling)[0] == expected and neighbour.loads == 2

    lose_blocks(1)
    assert engine.ask(PROMPT)[0] == expected and engine.counted("ucm_failed_loads") == 1
