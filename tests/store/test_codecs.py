"""A spec with a codec keeps the store's contract, in fewer bytes and under keys of its own."""

import subprocess
import sys
import threading

import pytest
import torch

import ucm
from tests.support.bounds import CODECS, holds_within_bounds, like_kv
from tests.support.engine import SPEC, Engine, spec_with
from tests.support.faults import flip_bit, regions
from ucm.base.spec import LAYOUTS
from ucm.transfer import coded_pages


class LossyEngine(Engine):
    """Its pages hold numbers like a model's, and are right if they are within the codec's bounds."""

    def right_page(self, key, layer):
        page = self.pages[layer][0]
        if not self._group(layer).encoding:
            return super().right_page(key, layer)
        numbers = like_kv(self._packed(page).shape, int.from_bytes(key[:4]) + layer).to(page.dtype)
        numbers = torch.stack(numbers.chunk(2, -1)) if self.spec.layout.startswith("split") else numbers
        return numbers.transpose(-3, -2) if self.spec.layout.endswith("nhd") else numbers

    def holds(self, keys, page_ids, layers=None):
        return all(self._layer_holds(keys, page_ids, layer) for layer in layers or range(self.spec.layers) if keys)

    def _layer_holds(self, keys, page_ids, layer):
        if not (group := self._group(layer)).encoding:
            return super().holds(keys, page_ids, [layer])
        exact = torch.stack([self._packed(self.right_page(key, layer)) for key in keys])
        lossy = torch.stack([self._packed(self.pages[layer][page_id]) for page_id in page_ids[: len(keys)]])
        return holds_within_bounds(self.spec.codec, group.key_dim, exact, lossy.cpu())

    def _group(self, layer):
        return next(group for group in self.spec.page_groups if layer in group.layers)

    def _packed(self, page):
        page = page.transpose(-3, -2) if self.spec.layout.endswith("nhd") else page
        return torch.cat(list(page), -1) if self.spec.layout.startswith("split") else page


def test_every_store_keeps_the_contract(store):
    engine = LossyEngine(store, spec_with(codec="int8"))
    keys, page_ids = engine.keys(8), engine.page_ids(8)
    assert engine.save(keys[:3]) == 3
    with engine.kv.begin_save(keys[3:], page_ids[3:], parent=keys[2]) as save:
        for layer in range(SPEC.layers):
            engine.compute(keys[3:], page_ids[3:], [layer])
            save.save_layer(layer)
        assert save.commit().wait() == 5
    assert store.attach(engine.spec).lookup(engine.keys(9)) == 8

    engine.scramble()
    load = engine.kv.load(keys, page_ids)
    for layer in range(SPEC.layers):
        assert load.wait_layer(layer) == 8 and engine.holds(keys, page_ids, [layer])
    engine.scramble()
    assert engine.kv.load_layer(2, [keys[6], keys[1]], [9, 4]).wait() == 2
    assert engine.holds([keys[6], keys[1]], [9, 4], [2])
    assert sum(int((layer != 1).flatten(1).any(1).sum()) for layer in engine.pages) == 2


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("codec", CODECS)
def test_any_layout_dtype_and_strides_round_trip(open_store, codec, layout):
    def make_layer(layer, shape, dtype):
        """Odd layers lie in reverse order of axes, and all have gaps, which hold NaN."""
        axes = list(range(len(shape)))[:: -1 if layer % 2 else 1]
        memory.append(torch.full([*(shape[axis] for axis in axes), 2], torch.nan, dtype=dtype))
        return memory[-1][..., 0].permute(axes)

    store = open_store(host_size="8MiB")
    for dtype, tokens in (("float16", 16), ("bfloat16", 64), ("float32", 32)):
        memory, spec = [], spec_with(codec=codec, layout=layout, dtype=dtype, block_tokens=tokens, layers=2)
        engine = LossyEngine(store, spec, pages=4, make_layer=make_layer)
        assert engine.save(keys := engine.keys(3)) == engine.load(keys) == 3
        assert all(each[..., 1].isnan().all() for each in memory)


@pytest.mark.parametrize(("batch_pages", "blocks"), [(1, 3), (3, 7), (5, 2)])
def test_a_transfer_is_cut_into_batches_off_the_callers_thread(open_store, monkeypatch, batch_pages, blocks):
    def watched(numbers, form):
        seen.append((len(numbers), threading.current_thread()))
        return quantize(numbers, form)

    seen, quantize = [], coded_pages.quantize
    monkeypatch.setattr(coded_pages, "quantize", watched)
    monkeypatch.setattr(coded_pages, "_CPU_BATCH_NUMBERS", batch_pages * 2048)
    engine = LossyEngine(open_store(host_size="8MiB"), spec_with(codec="kivi4"))
    assert engine.save(keys := engine.keys(blocks)) == engine.load(keys) == blocks
    assert sum(pages for pages, _ in seen) == 2 * SPEC.layers * blocks
    assert all(pages <= batch_pages and thread is not threading.current_thread() for pages, thread in seen)


@pytest.mark.parametrize(("codec", "least_gain"), [("fp8", 1.99), ("int8", 1.86), ("kivi4", 2.9), ("kivi2", 4.5)])
def test_more_tokens_fit(open_store, codec, least_gain):
    def blocks_that_fit(codec):
        spec = ucm.KVSpec("model", 1, 1, 128, "bfloat16", codec=codec)
        kv = open_store(host_size="2MiB").attach(spec, [torch.zeros(1, *spec.page_shape(), dtype=torch.bfloat16)])
        count = kv.save(spec.keys(range(1300 * 16)), [0] * 1300).wait()
        assert count == (2 << 20) // (-(-spec.block_bytes // 16) * 16)
        return count

    assert blocks_that_fit(codec) >= least_gain * blocks_that_fit(None)


def test_lossy_and_exact_blocks_never_meet(open_store):
    store, keys = open_store(host_size="8MiB"), SPEC.keys(range(32))
    specs = [spec_with(codec=codec) for codec in [*CODECS, None]]
    assert len({spec.keys(range(16))[0] for spec in specs}) == len(specs)
    for spec in specs:  # not even if the caller gives them the same keys
        engine = LossyEngine(store, spec)
        assert engine.kv.lookup(keys) == engine.load(keys) == 0 and "name" not in store.records(spec)
        assert engine.save(keys) == 2 and store.records(spec).put("name", b"value")
    assert [LossyEngine(store, spec).load(keys) for spec in specs] == [2] * len(specs)


def test_groups_keep_their_windows_and_other_state_stays_exact(open_store):
    groups = [
        ucm.LayerGroup([0], kv_heads=1, head_dim=70, value_dim=0),
        ucm.LayerGroup([1], head_dim=0, value_dim=32),
        ucm.LayerGroup([2], value_dim=15, window_tokens=32),
        ucm.LayerGroup([3], page_shape=[5, 7]),
        ucm.LayerGroup([4], dtype="int8"),
    ]
    engine = LossyEngine(open_store(host_size="8MiB"), spec_with(codec="kivi2", layers=5, groups=groups))
    engine.compute(keys := engine.keys(5), range(5))
    page_ids = [range(5), range(5), [3, 4], range(5), range(5)]
    assert engine.kv.save(keys, page_ids).wait() == 5
    assert (engine.kv.lookup(keys), engine.kv.lookup(keys[:4])) == (5, 0)
    engine.scramble()
    assert engine.kv.load(keys, page_ids).wait() == 5
    assert engine.holds(keys, range(5), [0, 1, 3, 4]) and engine.holds(keys[3:], [3, 4], [2])


@pytest.mark.parametrize("block_tokens", [3, 37, 48, 80])
@pytest.mark.parametrize("codec", ["fp8", "kivi4"])
def test_a_block_of_any_length_is_encoded_by_itself(open_store, codec, block_tokens):
    spec = spec_with(codec=codec, block_tokens=block_tokens, layers=1)
    pages = torch.rand(4, *spec.page_shape()).half()
    pages[1] *= 1000
    kv, keys = open_store(host_size="8MiB").attach(spec, [pages]), spec.keys(range(2 * block_tokens))
    assert kv.save(keys, [0, 1]).wait() == kv.load(keys, [2, 3]).wait() == 2
    assert 0 < (pages[2] - pages[0]).abs().max() < 1 / 16


@pytest.mark.parametrize("codec", CODECS)
def test_a_load_gives_only_finite_numbers(open_store, codec):
    spec = spec_with(codec=codec, layers=1)
    pages = like_kv((2, *spec.page_shape())).sign().half() * torch.finfo(torch.float16).max
    pages[0, 0, 0, :3] = torch.tensor([torch.nan, torch.inf, 1234])
    kv, keys = open_store(host_size="8MiB").attach(spec, [pages]), spec.keys(range(16))
    assert kv.save(keys, [0]).wait() == kv.load(keys, [1]).wait() == 1
    assert holds_within_bounds(codec, 32, pages[0].nan_to_num(0, 0), pages[1])


def test_a_restart_is_warm_and_damage_is_a_miss(open_store, folder):
    spec = spec_with(codec="fp8")
    engine = LossyEngine(store := open_store(disk_size="32MiB"), spec)
    engine.save(keys := engine.keys(6))
    store.close()
    start = engine.kv._pages[0]._encode(engine.right_page(keys[4], 2)[None]).numpy().tobytes()
    path = next(path for path in regions(folder) if start in path.read_bytes())
    flip_bit(path, path.read_bytes().index(start))
    assert LossyEngine(open_store(disk_size="32MiB", host_size="8MiB"), spec).load(keys) == 4


def test_a_cancelled_transfer_leaves_no_trace(open_store):
    engine, go_on = LossyEngine(store := open_store(host_size="8MiB"), spec_with(codec="fp8")), threading.Event()
    engine.save(stored := engine.keys(4, "stored"))
    engine.scramble()
    for launcher in store.runtime.cpu.streams._launchers.values():
        launcher.start(go_on.wait)
    transfers = [engine.kv.load(stored, range(4)), engine.kv.save(unsaved := engine.keys(4), range(4, 8))]
    for transfer in transfers:
        transfer.cancel()
    go_on.set()
    assert [transfer.wait() for transfer in transfers] == [0, 0] and engine.kv.lookup(unsaved) == 0
    store.close()
    assert all((layer == 1).all() for layer in engine.pages)


@pytest.mark.parametrize("tier", ["gpu_size", "host_size", "disk_size"])
def test_encoding_and_decoding_wait_for_the_engines_kernels(gpu, open_store, tier):
    engine = LossyEngine(open_store(**{tier: "32MiB"}), spec_with(codec="kivi4"), device=gpu.tensor_device)
    keys = engine.keys(6)
    gpu.run_late(lambda: engine.compute(keys, range(6)))
    assert engine.kv.save(keys, range(6)).wait() == 6
    gpu.run_late(engine.scramble)
    assert engine.kv.load(keys, range(6)).wait() == 6
    gpu.finish_engine()
    assert engine.holds(keys, range(6))


def test_the_gpu_pool_gets_the_stored_bytes(gpu, open_store):
    spec = spec_with(codec="kivi2")
    store = open_store(gpu_size=4 * spec.block_bytes, host_size="8MiB")
    engine, loaded = LossyEngine(store, spec, pages=4, device=gpu.tensor_device), []
    engine.save(demoted := engine.keys(4, "a")), engine.save(engine.keys(4, "b"))
    for _ in range(2):
        assert engine.kv.load(demoted, range(4)).wait() == 4
        loaded.append(torch.stack(engine.pages))
    counters = store.stats().counters
    assert counters["loaded_blocks_host"] == counters["loaded_blocks_gpu"] == 4 and torch.equal(*loaded)


@pytest.mark.parametrize(
    ("changes", "hint"),
    [
        ({"codec": "kivi"}, "did you mean"),
        ({"codec": ""}, "unknown codec"),
        ({"codec": "int8", "dtype": "fp8"}, "nothing to encode"),
        ({"codec": "int8", "dtype": "uint8"}, "nothing to encode"),
        ({"codec": "fp8", "groups": [ucm.LayerGroup(range(4), page_shape=[64])]}, "nothing to encode"),
        ({"codec": "int8", "block_tokens": 1}, "blocks of 16 tokens"),
        ({"codec": "int8", "groups": [ucm.LayerGroup(range(4), head_dim=0)]}, "value_dim"),
        ({"groups": [ucm.LayerGroup(range(4), head_dim=0, value_dim=8)]}, "head_dim"),
    ],
)
def test_what_a_codec_cannot_do_is_refused(changes, hint):
    with pytest.raises(ucm.InvalidArgumentError, match=hint):
        spec_with(**changes)


def test_a_scheduler_needs_no_torch():
    code = """if True:
        import sys, ucm
        spec = ucm.KVSpec("model", 2, 2, 64, "bf16", codec="kivi4")
        assert ucm.open(host_size="1MiB").attach(spec).lookup(spec.keys(range(16))) == 0
        print("torch" in sys.modules)"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"
