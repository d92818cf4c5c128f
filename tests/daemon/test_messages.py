"""The protocol's messages, under the oldest protobuf that the package allows."""

from tests.support.engine import Engine
from ucm.daemon.protocol.messages import stats_message, stats_of
from ucm.daemon.protocol.v1 import store_pb2 as pb


def test_stats_need_no_dictionaries_as_a_maps_messages(open_store, monkeypatch):
    reply_type = pb.StatsReply

    def as_before_6_30(**fields):
        if any(isinstance(value, dict) for name in ("tiers", "policies") for value in fields[name].values()):
            raise TypeError("Parameter to CopyFrom() must be instance of same class")
        return reply_type(**fields)

    as_before_6_30.Tier, as_before_6_30.Policy = reply_type.Tier, reply_type.Policy
    monkeypatch.setattr(pb, "StatsReply", as_before_6_30)
    engine = Engine(store := open_store(host_size="1MiB"))
    engine.save(engine.keys(4))
    stats = store.stats()
    assert stats.tiers and stats.policies and stats_of(stats_message(stats)) == stats
