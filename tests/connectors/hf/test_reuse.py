import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import DynamicCache

import ucm
from tests.support.faults import damage_page
from tests.support.models import plain_greedy, tiny_model, tokens
from ucm.attention.selection import SELECTIONS
from ucm.compression import Compress, Guard
from ucm.connectors.hf import Runner
from ucm.connectors.hf.model import cache_argument
from ucm.connectors.hf.reuse import open_sequence
from ucm.reuse import ChunkReuse
from ucm.sparse import Sparse
from ucm.speculation import PMRTree

A, B, C = tokens(100, 1), tokens(70, 2), tokens(96, 3)
OPENING, QUESTION = tokens(5, 4), tokens(9, 5)
PARTS = [OPENING, C, A, B, QUESTION]
STORED_TOKENS = 96 + 96 + 64
EVERY_TOKEN = ChunkReuse(recompute=0.9999, threshold=0)  # rounds up to all, and still goes through the repair
ROTATION = ChunkReuse("rotation")

ROPES = {
    "llama 3": ("llama", {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}),
    "yarn": ("qwen3", {"rope_type": "yarn", "factor": 32.0}),
    "linear": ("qwen2", {"rope_type": "linear", "factor": 2.0}),
    "sliding": ("mistral", None),
    "partial": ("gpt_neox", None),
    "interleaved": ("cohere", None),
    "partial and interleaved": ("glm", None),
}


@pytest.fixture(scope="module")
def model():
    return tiny_model(num_hidden_layers=5)


@pytest.fixture
def warm(model, open_store):
    def warmed(setting=None, model=model, **options):
        runner = Runner(model, open_store(host_size="8MiB"), reuse=setting or ChunkReuse(), **options)
        assert runner.store_chunks([A, B, C]) == STORED_TOKENS
        return runner

    return warmed


def flat(parts):
    return list(itertools.chain(*parts))


def true_rows(model, prompt, cache_type=DynamicCache):
    """[layers, kv_heads, tokens, width]"""
    with torch.no_grad():
        model(torch.tensor([prompt]), **{cache_argument(model): (cache := cache_type())})
    return torch.stack([torch.cat([layer.keys[0], layer.values[0]], -1) for layer in cache.layers])


def stitched_rows(runner, parts):
    context = runner._context(None, count := len(flat(parts)))
    buffers = [buffer.fill_(torch.nan) for buffer in context.allocator.allocate(context.layout, 1, count)]
    open_sequence(context, parts).read(buffers)
    return torch.cat(buffers)[:, :, :count]


def differing(rows, others):
    """[layers, tokens]"""
    return ~((rows - others).norm(dim=(1, 3)) <= 1e-3 * others.norm(dim=(1, 3)))


def test_documents_serve_in_another_order_from_every_kind_of_store(model, store):
    runner = Runner(model, store, reuse=EVERY_TOKEN)
    cold, moved = runner.generate([A, B, C, QUESTION], 8), runner.generate(PARTS, 8)
    assert cold.tokens == plain_greedy(model, A + B + C + QUESTION, 8) and cold.reuse.is_exact
    assert moved.tokens == plain_greedy(model, flat(PARTS), 8)
    assert (cold.reused_tokens, moved.reused_tokens, moved.reuse.chunks) == (0, STORED_TOKENS, 3)
    assert runner.generate(flat([B, QUESTION, A, QUESTION]), 1).reused_tokens == 64 + 96
    store.flush()  # a block is pinned until it is on disk
    assert store.stats().pinned_blocks == 0


@pytest.mark.parametrize("name", ROPES)
def test_turned_keys_are_exact_in_the_first_layer_and_a_whole_repair_in_all(warm, name):
    architecture, rope = ROPES[name]
    scaled = {"rope_parameters": rope | {"rope_theta": 1e4, "original_max_position_embeddings": 64}} if rope else {}
    model = tiny_model(architecture, max_position_embeddings=2048, **scaled)
    runner, expected = warm(ROTATION, model), true_rows(model, flat(PARTS))
    wrong = differing(stitched_rows(runner, PARTS), expected)
    assert not wrong[0].any() and wrong[1].any()
    assert not differing(stitched_rows(runner.with_options(reuse=EVERY_TOKEN), PARTS), expected).any()


@pytest.mark.parametrize("method", ["adaptive", "progressive", "cacheblend", "epic", "random"])
def test_a_repair_equals_a_whole_pass_that_keeps_the_other_tokens_stored_kv(model, warm, method):
    runner = warm(ChunkReuse(method))
    rows, stored = stitched_rows(runner, PARTS), stitched_rows(runner.with_options(reuse=ROTATION), PARTS)
    is_kept = (rows == stored).all(3).all(1)
    is_kept[:, :5] = False

    class Keeping(DynamicCache):
        def update(self, keys, values, layer, *_, **__):
            merged = torch.where(is_kept[layer, :, None], stored[layer], torch.cat([keys, values], -1))
            return super().update(*merged.chunk(2, -1), layer)

    assert not differing(rows, true_rows(model, flat(PARTS), Keeping)).any()
    assert 100 < is_kept[-1].sum() < STORED_TOKENS and (is_kept[1:-1] <= is_kept[2:]).all()


@contextlib.contextmanager
def counted_tokens():
    """That went through each layer's MLP. A hook would keep the runner from the store."""
    counts = []
    with torch.profiler.profile(record_shapes=True) as profile:
        yield counts
    counts += [event.input_shapes[0][1] for event in profile.events() if event.name == "aten::silu"]


@pytest.mark.parametrize("method", ["adaptive", "progressive", "cacheblend", "epic", "rotation"])
def test_the_report_counts_what_the_layers_really_computed(model, warm, method):
    runner = warm(ChunkReuse(method))
    with counted_tokens() as counts:
        stats = runner.generate(PARTS, 1).reuse
    assert stats.computed_token_layers == sum(counts) < stats.full_token_layers == 5 * len(flat(PARTS))
    assert method not in ("adaptive", "progressive") or counts[-1] < counts[-2] < counts[-3]


def test_the_knob_goes_from_fast_to_exact(model, warm):
    runner = warm()
    results = [runner.with_options(reuse=ChunkReuse(recompute=each)).generate(PARTS, 8) for each in (0, 0.2, 0.6, 1)]
    shares = [result.reuse.computed_share for result in results]
    assert shares == sorted(set(shares)) and shares[0] < 0.1 and shares[-1] == 1
    assert results[-1].reuse.is_exact and results[-1].tokens == plain_greedy(model, flat(PARTS), 8)


def test_only_tokens_that_drift_go_on(warm):
    runner = warm(ChunkReuse("progressive", 0.9, threshold=1))
    steady = runner.with_options(reuse=ChunkReuse("progressive", 0.9, threshold=0))
    assert runner.generate(PARTS, 1).reuse.computed_share < 0.8 < steady.generate(PARTS, 1).reuse.computed_share


def test_a_chunk_that_is_a_true_prefix_is_exact(model, warm):
    result = warm(ROTATION).generate([A, QUESTION], 8)
    assert result.tokens == plain_greedy(model, A + QUESTION, 8)
    assert result.reused_tokens == 96 and result.reuse.is_exact


def test_an_exact_prefix_is_used_first(model, warm):
    runner = warm(ROTATION)
    runner.with_options().generate(flat([OPENING, C, A[:50]]), 1)
    assert not differing(stitched_rows(runner, PARTS), true_rows(model, flat(PARTS)))[:, :144].any()
    result = runner.generate(PARTS, 1)
    assert (result.reused_tokens, result.reuse.chunk_tokens) == (144 + 48 + 64, 48 + 64)


@pytest.mark.parametrize("options", [{}, {"draft": PMRTree()}, {"compress": Compress("keydiff", ratio=0.5)}])
def test_repaired_kv_never_serves_a_runner_that_reuses_no_chunks(model, open_store, warm, options):
    runner, parts = warm(**options), [tokens(20, 9), *PARTS]
    assert runner.generate(parts, 40).reuse.chunk_tokens == STORED_TOKENS
    result = runner.with_options(**options).generate(parts, 40)
    assert result.reused_tokens <= 16
    assert (
        result.tokens == Runner(model, open_store(host_size="8MiB", disk_size=0), **options).generate(parts, 40).tokens
    )


def test_chunks_are_apart_from_exact_kv_other_tenants_and_other_models(warm):
    runner = warm()
    assert runner.with_options().generate(A + QUESTION, 1).reused_tokens == 0
    assert runner.generate(flat(PARTS), 1, salt="other").reused_tokens == 0
    other = Runner(tiny_model(seed=1, num_hidden_layers=5), runner._store, reuse=ChunkReuse())
    assert other.generate(PARTS, 1).reused_tokens == 0


@pytest.mark.parametrize("offset", [1, 15, 16, 37])
def test_chunks_are_found_at_any_offset_of_a_flat_prompt_or_of_a_part(model, warm, offset):
    runner, context = warm(EVERY_TOKEN), flat([tokens(offset, 6), B, [7], C, A[:40]])
    for prompt in (context + QUESTION, [context, QUESTION]):
        result = runner.generate(prompt, 4)
        assert result.reuse.chunk_tokens == 64 + 96 + 32 and result.tokens == plain_greedy(model, context + QUESTION, 4)


@pytest.mark.parametrize(
    "parts", [[[], A, [], [3], A, A, [4]], [B, C, []], [[], [5]], [[1], [2], C], [B, tokens(50, 7), C, QUESTION]]
)
def test_empty_repeated_short_and_unknown_parts(model, warm, parts):
    runner = warm(EVERY_TOKEN)
    assert runner.generate(parts, 6).tokens == plain_greedy(model, flat(parts), 6)
    assert not stitched_rows(runner.with_options(reuse=ChunkReuse()), parts).isnan().any()


def test_chunks_are_learned_after_a_stopped_stream_unless_that_is_off(model, open_store):
    runner = Runner(model, open_store(host_size="8MiB"), reuse=ChunkReuse())
    runner.with_options(reuse=ChunkReuse(learn=False)).generate([A, B, QUESTION], 1)
    next(stream := runner.stream([B, C, QUESTION], 8))
    stream.close()
    assert runner.store_chunks([B, C]) == 0 and runner.store_chunks([A, A, [], [1]]) == 96


@pytest.mark.parametrize("layer", [0, 3])
def test_a_damaged_chunk_is_computed_and_stored_again(model, open_store, folder, layer):
    with open_store(disk_size="16MiB") as store:
        Runner(model, store, reuse=EVERY_TOKEN).store_chunks([A, B, C])
    damage_page(folder, true_rows(model, A[:96])[layer, :, 32:48])
    runner = Runner(model, open_store(disk_size="16MiB"), reuse=EVERY_TOKEN)
    damaged, healed = runner.generate(PARTS, 8), runner.generate(PARTS, 8)
    assert damaged.tokens == healed.tokens == plain_greedy(model, flat(PARTS), 8)
    assert (damaged.reuse.lost_chunks, damaged.reuse.chunks, healed.reuse.chunks) == (1, 2, 3)


def test_batches_drafts_ratings_and_threads_agree_with_one_request(model, warm):
    runner, prompts = warm(), [PARTS, [OPENING, B, A, QUESTION]]
    expected = [runner.generate(prompt, 12).tokens for prompt in prompts]
    for each in (runner, runner.with_options(reuse=ChunkReuse(), draft=PMRTree())):
        assert [result.tokens for result in each.generate_batch(prompts, 12)] == expected
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: runner.generate(prompt, 12).tokens, prompts * 6)) == expected * 6
    rated = runner.with_options(reuse=EVERY_TOKEN).log_probs(PARTS)
    assert rated.reused_tokens == STORED_TOKENS
    assert rated.log_probs == pytest.approx(runner.with_options().log_probs(PARTS).log_probs, abs=1e-3)


@pytest.mark.parametrize("compress", ["snapkv,ratio=0.5", "kvzip,ratio=0.5", "int8"])
def test_a_wholly_repaired_context_compresses_as_an_exact_one(warm, compress):
    runner = warm(EVERY_TOKEN, compress=Compress.parse(compress))
    result, expected = (each.generate(PARTS, 8) for each in (runner, runner.with_options(compress=runner._compress)))
    assert (result.tokens, result.kv_bytes) == (expected.tokens, expected.kv_bytes)
    assert result.reused_tokens == STORED_TOKENS


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"sparse": Sparse()}, "give one of the two"),
        ({"compress": Compress("h2o", ratio=0.5)}, "must compute every token"),
        ({"compress": Compress("keydiff", max_tokens=64)}, "must compute every token"),
        ({"compress": Compress("keydiff", ratio=0.5), "guard": Guard()}, "would blame compression"),
        ({"reuse": "adaptive"}, "must be a ucm.reuse.ChunkReuse"),
    ],
)
def test_unsound_combinations_are_refused(model, open_store, options, problem):
    with pytest.raises(ucm.InvalidArgumentError, match=problem):
        Runner(model, open_store(host_size="8MiB"), **{"reuse": ChunkReuse()} | options)


def test_models_whose_keys_cannot_be_turned_are_refused(open_store):
    store, rope = open_store(host_size="8MiB"), {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    with pytest.raises(ucm.UnsupportedModelError, match="does not tell positions by rotating"):
        Runner(tiny_model("gpt2"), store, reuse=ChunkReuse())
    runner = Runner(tiny_model(rope_parameters=rope, max_position_embeddings=128), store, reuse=ChunkReuse())
    with pytest.raises(ucm.UnsupportedModelError, match="rotates all its keys anew"):
        runner.generate(PARTS, 1)


@pytest.mark.parametrize(
    ("text", "problem"),
    [("adaptve", "did you mean"), ("adaptive,recompute=2", "from 0 to 1"), ("epic,recompute=0.1", "takes no")],
)
def test_a_wrong_setting_is_named(text, problem):
    with pytest.raises(ucm.InvalidArgumentError, match=problem):
        ChunkReuse.parse(text)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_method_runs_on_the_device(warm, device):
    model = tiny_model(num_hidden_layers=5).to(device)
    assert warm(EVERY_TOKEN, model).generate(PARTS, 8).tokens == plain_greedy(model, flat(PARTS), 8)
    for method in SELECTIONS:
        assert 0 < warm(ChunkReuse(method), model).generate(PARTS, 2).reuse.computed_share < 0.7


@pytest.mark.parametrize("salt", [None, "cold"])
def test_the_report_counts_what_compression_reads_too(model, warm, salt):
    runner = warm(ChunkReuse(learn=False), compress=Compress("snapkv", ratio=0.5))
    runner.generate([QUESTION, QUESTION], 1, salt="probes")
    with counted_tokens() as counts:
        stats = runner.generate(PARTS, 1, salt=salt).reuse
    assert stats.computed_token_layers == sum(counts)


def test_nothing_is_learned_after_an_error_in_the_callback(warm):
    runner, new = warm(), tokens(64, 77)
    with pytest.raises(ZeroDivisionError):
        runner.generate([OPENING, new, QUESTION], 4, on_token=lambda _: 1 / 0)
    assert runner.store_chunks([new]) == 64


def test_chunks_behind_a_lead_in_are_turned_to_their_place_and_never_taken_for_exact(model, open_store):
    runner = Runner(model, open_store(host_size="8MiB"), reuse=ROTATION)
    runner.wrapped.lead_in = tuple(tokens(21, 8))
    assert runner.store_chunks([A, B, C]) == STORED_TOKENS
    assert not differing(stitched_rows(runner, PARTS), true_rows(model, flat(PARTS)))[0].any()
    first, alone = runner.generate([B, C, QUESTION], 1), runner.generate([A, QUESTION], 8)
    assert first.reuse.chunk_tokens == 48 + 96 and not first.reuse.is_exact
    assert alone.tokens == plain_greedy(model, A + QUESTION, 8) and alone.reuse.is_exact
    assert Runner(model, runner._store, reuse=ROTATION).generate(flat(PARTS), 1).reuse.chunks == 0
