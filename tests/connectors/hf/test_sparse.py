import contextlib
import itertools
from dataclasses import replace

import pytest
import torch

import ucm
from tests.sparse.batches import batch_of, no_waits
from tests.support.faults import failing_with, flip_bit, regions
from tests.support.models import plain_greedy, tiny_model, tokens
from ucm.compression import Compress
from ucm.connectors.hf import Runner
from ucm.connectors.hf.model import Model
from ucm.connectors.hf.tap import TappedCache
from ucm.sparse import Sparse
from ucm.sparse.kv import SparseKV
from ucm.sparse.settings import SCORERS
from ucm.store.view import KVView

PROMPT = tokens(700)
QUARTER = Sparse("gsa", keep=0.25, dense_layers=1)
EVERY_BLOCK = Sparse(keep=0.999, dense_layers=1, dense_below=0)  # rounds up to all, and still takes the sparse path


@pytest.fixture(scope="module")
def model():
    return tiny_model(num_hidden_layers=4)


@pytest.fixture(scope="module")
def quarter_answer(model):
    with ucm.open(host_size="8MiB") as store:
        return Runner(model, store, sparse=QUARTER).generate(PROMPT, 40).tokens


def test_reading_every_block_is_dense_attention_in_every_kind_of_store(model, store):
    runner, expected = Runner(model, store, sparse=EVERY_BLOCK), plain_greedy(model, PROMPT, 24)
    cold, warm = runner.generate(PROMPT, 24), runner.generate(PROMPT, 24)
    assert cold.tokens == warm.tokens == expected
    assert (cold.reused_tokens, warm.reused_tokens, warm.sparse.steps) == (0, 688, 23)
    store.flush()  # a block is pinned until it is on disk
    assert store.stats().pinned_blocks == 0


def test_the_answer_depends_on_neither_the_tier_nor_prefetching(model, store, quarter_answer):
    runner = Runner(model, store)
    with_it, without = (
        runner.with_options(sparse=replace(QUARTER, prefetch=prefetch)).generate(PROMPT, 40)
        for prefetch in (True, False)
    )
    assert with_it.tokens == without.tokens == quarter_answer != plain_greedy(model, PROMPT, 40)
    assert without.sparse.prefetched_blocks == 0
    assert without.sparse.fetched_bytes == (without.sparse.chosen_blocks - without.sparse.pool_hits) * 16 * 32 * 4
    assert with_it.sparse.prefetched_blocks > 0


@pytest.mark.parametrize("architecture", ["qwen3", "mistral", "gpt2", "gpt_bigcode"])
@pytest.mark.parametrize("length", [1, 32, 300])
def test_other_architectures_and_lengths(open_store, architecture, length):
    model = tiny_model(architecture)
    runner = Runner(model, open_store(host_size="8MiB"), sparse=EVERY_BLOCK)
    for _ in range(2):
        assert runner.generate(PROMPT[:length], 35).tokens == plain_greedy(model, PROMPT[:length], 35)


def test_sliding_layers_stay_bounded_in_a_long_answer(open_store):
    model = tiny_model("qwen2", use_sliding_window=True, sliding_window=24, max_window_layers=2)
    runner = Runner(model, open_store(host_size="8MiB"), sparse=EVERY_BLOCK)
    assert runner.generate(PROMPT, 330).tokens == plain_greedy(model, PROMPT, 330)


@pytest.mark.parametrize("method", SCORERS)
def test_a_step_equals_dense_attention_with_the_other_blocks_masked(model, open_store, method, monkeypatch):
    prompt, rated, scorer, seen = PROMPT[:600], PROMPT[600:630], SCORERS[method], [None] * 4
    score, scored = scorer.logits, []
    monkeypatch.setattr(type(scorer), "logits", lambda _, *given: scored.append(score(*given)) or scored[-1].clone())
    runner = Runner(model, open_store(host_size="8MiB"), sparse=replace(QUARTER, method=method))
    log_probs = runner.log_probs([prompt, rated]).log_probs

    def attend(layer, queries, rows, scale):
        seen[layer] = rows = rows if seen[layer] is None else torch.cat([seen[layer], rows], 1)
        (keys, values), count, blocks = rows.chunk(2, -1), queries.shape[1], (rows.shape[1] - 1) // 16
        mask = torch.ones(4, count, rows.shape[1], dtype=torch.bool).tril(rows.shape[1] - count)
        if count == 1 and layer:
            summaries = scorer.summarize(keys[:, : 16 * blocks].unflatten(1, (blocks, 16)).transpose(0, 1))
            # A key's last bit can move a summary by a level and so turn a close choice: follow the runner's scores.
            batch = batch_of(torch.arange(blocks + 1)[None], [rows.shape[1]])
            own_scores = score(queries.reshape(1, 2, 2, 16) * scale, summaries, batch)[0, :, :, :blocks]
            scores = scored.pop(0)[0, :, :, :blocks]
            assert (scores - own_scores).abs().max() < 0.1 * own_scores.std()
            weights = scores.softmax(-1).sum(1)
            weights[:, [0, -1, -2]] = 9
            is_chosen = torch.zeros(2, blocks, dtype=torch.bool)
            is_chosen.scatter_(1, torch.from_numpy(weights.numpy().argpartition(-blocks // 4)[:, -blocks // 4 :]), True)
            mask[:, 0, : 16 * blocks] = is_chosen.repeat_interleave(2, 0).repeat_interleave(16, 1)
        return torch.nn.functional.scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=True)

    own, cache = Model(model, 16), TappedCache(4, attend, lambda: 0 if seen[-1] is None else seen[-1].shape[1])
    logits = [own.forward([piece], cache)[0] for piece in [prompt + rated[:1], *([token] for token in rated[1:-1])]]
    expected = torch.stack(logits).log_softmax(-1)[range(29), rated[1:]]
    assert log_probs == pytest.approx(expected.tolist(), abs=2e-3)


@pytest.mark.parametrize("setting", [Sparse(keep=1), Sparse(dense_below=800), Sparse(budget_tokens=4096)])
def test_what_would_read_everything_stays_dense_and_exact(model, open_store, setting):
    result = Runner(model, open_store(host_size="8MiB"), sparse=setting).generate(PROMPT, 20)
    assert result.tokens == plain_greedy(model, PROMPT, 20) and result.sparse is None


def test_only_the_prompt_is_stored_and_it_is_exact(model, open_store, quarter_answer):
    runner = Runner(model, store := open_store(host_size="8MiB"), sparse=QUARTER)
    longer = PROMPT + runner.generate(PROMPT, 40).tokens
    assert store.stats().blocks == 2 * 43  # the prompt's, and their summaries
    exact = runner.with_options().generate(longer, 10)
    assert exact.reused_tokens == 688 and exact.tokens == plain_greedy(model, longer, 10)


def test_a_hit_brings_its_summaries_also_after_a_restart(model, open_store, quarter_answer):
    with open_store(disk_size="32MiB") as store:
        (plain := Runner(model, store)).generate(PROMPT[:400], 1)
        first = plain.with_options(sparse=QUARTER).generate(PROMPT, 40)
    runner = Runner(model, open_store(disk_size="32MiB"), sparse=QUARTER)
    again, stranger = runner.generate(PROMPT, 40), runner.generate(PROMPT, 1, salt="other")
    assert first.tokens == again.tokens == quarter_answer
    assert [(each.reused_tokens, each.sparse.summarized_blocks) for each in (first, again, stranger)] == [
        (400, 43),
        (688, 0),
        (0, 43),
    ]


def test_a_long_context_is_never_resident_and_a_cap_holds(open_store):
    model, prompt = tiny_model(num_hidden_layers=16, max_position_embeddings=4096), tokens(3000)
    runner, whole_bytes = Runner(model, open_store(host_size="32MiB")), 3000 * 16 * 256
    for setting in (Sparse(keep=0.1), Sparse(max_bytes=whole_bytes * 4 // 10)):
        result = runner.with_options(sparse=setting).generate(prompt, 20)
        assert result.kv_bytes < result.sparse.peak_bytes <= whole_bytes * (0.4 if setting.max_bytes else 0.5)
    assert result.sparse.peak_bytes > whole_bytes * 0.39
    with pytest.raises(ucm.InvalidArgumentError, match="need at least"):
        runner.with_options(sparse=Sparse(max_bytes=whole_bytes // 10)).generate(prompt, 20)


def test_running_requests_share_a_budget(model, open_store):
    runner = Runner(model, open_store(host_size="8MiB"), sparse=Sparse(shared_tokens=512, min_tokens=0))
    next(other := runner.stream(PROMPT, 5))
    beside = runner.generate(PROMPT, 5)
    other.close()
    assert (beside.sparse.budget_tokens, runner.generate(PROMPT, 5).sparse.budget_tokens) == (256, 512)


def test_a_target_that_cannot_be_met_gives_the_least_budget(model, open_store):
    runner = Runner(model, open_store(host_size="8MiB"), sparse=Sparse(step_s=1e-9, min_tokens=96))
    assert runner.generate(PROMPT, 20).sparse.budget_tokens == 96


def test_captured_attention_grows_with_the_budget(model, open_store):
    runner = Runner(model, open_store(host_size="8MiB"))
    some, more, all_of_it = (
        runner.with_options(sparse=Sparse(keep=keep, audit=True)).generate(PROMPT, 9).sparse.captured_attention
        for keep in (0.1, 0.5, 0.999)
    )
    assert 0.1 < some < more < all_of_it == 1


def test_other_saves_cannot_evict_the_context(model, open_store, quarter_answer):
    runner = Runner(model, open_store(host_size="1MiB"), sparse=QUARTER)
    plain, seeds = runner.with_options(), iter(range(1, 99))
    result = runner.generate(PROMPT, 40, on_token=lambda _: plain.generate(tokens(100, next(seeds)), 1))
    assert result.tokens == quarter_answer and result.sparse.recoveries == 0


@pytest.mark.parametrize("fault", ["damage", "clear"])
def test_a_lost_block_is_computed_again(model, open_store, folder, quarter_answer, fault):
    store, seen = open_store(disk_size="32MiB"), []

    def on_token(token):
        seen.append(token)
        if len(seen) == 25 and fault == "clear":
            store.clear()
        for region in regions(folder) if len(seen) == 25 and fault == "damage" else []:
            for offset in range(400_000, min(region.stat().st_size, 700_000), 4000):
                flip_bit(region, offset)

    result = Runner(model, store, sparse=QUARTER).generate(PROMPT, 40, on_token=on_token)
    assert result.tokens == quarter_answer and result.sparse.recoveries >= 1
    assert store.stats().pinned_blocks == 0


def test_a_store_that_keeps_failing_is_a_clear_error(model, open_store, drive):
    store = open_store(disk_size="32MiB")
    drive.before_read = failing_with(5)
    with pytest.raises(ucm.BlockLostError, match="could not be read back"):
        Runner(model, store, sparse=QUARTER).generate(PROMPT, 5)
    assert store.stats().pinned_blocks == 0


def test_a_store_that_is_too_small_is_refused_before_any_work(model, open_store, start_daemon, connect):
    for store in (open_store(host_size="512KiB"), connect(start_daemon(host_size="512KiB"))):
        with pytest.raises(ucm.InvalidArgumentError, match="holds 512 KiB"):
            Runner(model, store, sparse=QUARTER).stream(PROMPT, 5)
        assert store.stats().counters["lookup_blocks"] == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_and_other_block_sizes(open_store, dtype):
    runner = Runner(tiny_model(initializer_range=0.05).to(dtype), open_store(host_size="8MiB"), block_tokens=10)
    expected = runner.log_probs([PROMPT, PROMPT[:25]]).log_probs
    assert runner.with_options(sparse=EVERY_BLOCK).log_probs([PROMPT, PROMPT[:25]]).log_probs == pytest.approx(
        expected, abs=0.05
    )


def test_a_batch_gives_each_prompts_own_answer(model, open_store, quarter_answer):
    long, short = Runner(model, open_store(host_size="8MiB"), sparse=QUARTER).generate_batch([PROMPT, PROMPT[:9]], 40)
    assert (long.tokens, short.tokens) == (quarter_answer, plain_greedy(model, PROMPT[:9], 40))


def test_refusals(model, open_store):
    runner = Runner(model, store := open_store(host_size="8MiB"))
    for problem, options in {
        "one of the two": {"sparse": QUARTER, "compress": Compress("keydiff")},
        "must be a ucm.sparse.Sparse": {"sparse": "gsa"},
        "has 4 layers": {"sparse": Sparse(dense_layers=[4])},
    }.items():
        with pytest.raises(ucm.InvalidArgumentError, match=problem):
            runner.with_options(**options)
    with pytest.raises(ucm.InvalidArgumentError, match="own loop"):
        runner.with_options(sparse=QUARTER).cache([PROMPT])
    with pytest.raises(ucm.UnsupportedModelError, match="latent attention"):
        Runner(tiny_model("deepseek_v3"), store, sparse=QUARTER)


@pytest.mark.gpu
@pytest.mark.parametrize("tier", ["host_size", "disk_size"])
def test_on_a_gpu(open_store, tier):
    model = tiny_model().cuda()
    runner = Runner(model, open_store(**{tier: "32MiB"}), sparse=EVERY_BLOCK)
    assert runner.generate(PROMPT, 24).tokens == plain_greedy(model, PROMPT, 24)
    settings = [replace(QUARTER, prefetch=prefetch) for prefetch in (True, False)]
    with_it, without = (runner.with_options(sparse=each).generate(PROMPT, 40) for each in settings)
    assert with_it.tokens == without.tokens


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_no_layer_of_a_step_waits_unless_blocks_come_from_the_disk(open_store, monkeypatch, device):
    model, attend = tiny_model().to(device), SparseKV.attend

    def watched(kv, layer, queries, *rest):
        with no_waits(device) if queries.shape[1] == 1 else contextlib.nullcontext():
            return attend(kv, layer, queries, *rest)

    monkeypatch.setattr(SparseKV, "attend", watched)
    stats = Runner(model, open_store(host_size="8MiB"), sparse=QUARTER).generate(PROMPT, 8).sparse
    assert (stats.steps, stats.stalls) == (7, 0) and 0 < stats.pool_hits < stats.chosen_blocks
    with pytest.raises(RuntimeError, match=r"waits for the device|synchronizing"):
        Runner(model, open_store(disk_size="32MiB"), sparse=QUARTER).generate(PROMPT, 8)


def test_a_block_evicted_before_its_pin_is_saved_again(model, open_store, quarter_answer, monkeypatch):
    real, calls = KVView.pin, itertools.count()

    def late_pin(view, keys):
        if next(calls) % 2:
            view.delete(keys[-1:])
        return real(view, keys)

    monkeypatch.setattr(KVView, "pin", late_pin)
    result = Runner(model, open_store(host_size="8MiB"), sparse=QUARTER).generate(PROMPT, 40)
    assert result.tokens == quarter_answer and result.sparse.recoveries == 0


def test_a_tenant_of_a_daemon_is_held_to_its_quota(model, quarter_answer, start_daemon, connect, tmp_path):
    (tenants := tmp_path / "tenants.toml").write_text(
        f"[free]\ntoken = '{'f' * 16}'\n[small]\ntoken = '{'s' * 16}'\nquota = '256KiB'"
    )
    daemon = start_daemon(host_size="8MiB", tenants_file=tenants)
    free, small = (Runner(model, connect(daemon, token=letter * 16), sparse=QUARTER) for letter in "fs")
    assert free.generate(PROMPT, 40).tokens == quarter_answer
    with pytest.raises(ucm.InvalidArgumentError, match="holds 256 KiB"):
        small.generate(PROMPT, 40)
    daemon.kill()
    with pytest.raises(ucm.DaemonError, match="cannot be reached"):
        free.generate(PROMPT, 40)


def test_a_latency_target_leaves_short_sequences_dense(model, open_store):
    runner = Runner(model, open_store(host_size="8MiB"), sparse=Sparse(step_s=1e-9, dense_below=740, dense_layers=1))
    assert runner.generate(PROMPT, 41).tokens == plain_greedy(model, PROMPT, 41)
