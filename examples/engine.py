"""How an engine uses the store: look a prompt up, load what is there under compute, and save the rest."""

import tempfile

import torch

import ucm

spec = ucm.KVSpec(model="example", layers=4, kv_heads=2, head_dim=64, dtype="bfloat16", block_tokens=16)
pages = [torch.zeros(100, *spec.page_shape(), dtype=torch.bfloat16) for _ in range(spec.layers)]


def serve(kv: ucm.KV, token_ids: list[int], page_ids: list[int]) -> int:
    keys = spec.keys(token_ids, salt="tenant-a")
    hit = kv.lookup(keys)
    load = kv.load(keys[:hit], page_ids[:hit])
    with kv.begin_save(keys, page_ids, after=load) as save:
        for layer in range(spec.layers):
            if load.wait_layer(layer) < hit:
                load.cancel()
                save.abort()
                return serve(kv, token_ids, page_ids)  # the pass is void; the bad block is a miss now
            pages[layer][page_ids[hit:]] = 1.0  # stands for computing this layer
            save.save_layer(layer)
        save.commit().wait()
    return hit


with tempfile.TemporaryDirectory() as folder:
    for page_ids in ([3, 1, 4, 15], [92, 65, 35, 89]):  # the second turn is after a restart
        with ucm.open(host_size="16MiB", disk_path=folder, disk_size="64MiB") as store:
            print(f"loaded {serve(store.attach(spec, pages), list(range(64)), page_ids)} of 4 blocks")
