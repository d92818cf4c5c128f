"""Saves blocks for an owner."""

from ucm.base.keys import key_array
from ucm.base.owners import owner_of


def save_for(engine, store, salt, blocks=3, owner=None):
    keys, tiers = engine.keys(blocks, salt), store.runtime.tiers
    with tiers.lock:
        rows = tiers.index.pin_keys(engine.kv.families[0].stored_keys(key_array(keys)))
        tiers.index.owners[rows] = owner or owner_of(salt)
    assert engine.save(keys) == blocks
    with tiers.lock:
        tiers.unpin(rows)
    return keys


def erase_from_remotes(store, salt, model=None):
    return store.runtime.sources[-1].clear(model, None, owner_of(salt))
