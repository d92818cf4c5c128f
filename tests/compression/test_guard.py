import prometheus_client
import pytest

from tests.support.models import plain_greedy, tiny_model, tokens
from ucm.attention.scorers.streaming import Streaming
from ucm.compression import Compress, Guard
from ucm.compression.cap import Cap
from ucm.connectors.hf import Runner


@pytest.fixture
def model():
    return tiny_model(initializer_range=0.1)


@pytest.fixture
def runner(model, open_store):
    return Runner(model, open_store(host_size="64MiB"))


def ask(runner, seeds):
    return [runner.generate([tokens(120, seed), [7, 8, 9]], 4) for seed in seeds]


def test_a_setting_that_loses_nothing_has_no_error(runner):
    ask(
        runner.with_options(compress=Compress("keydiff", max_tokens=500), guard=(guard := Guard(1, window=2))), range(3)
    )
    report = guard.report()
    assert max(report.errors) < 1e-4 and report.evicted_attention == [0] * 3
    assert (report.samples, report.score, report.alerts, report.rollbacks) == (3, 1, 0, 0)


def test_a_regression_raises_one_alert_and_shows_in_the_metrics(runner, monkeypatch):
    alerts, registry = [], prometheus_client.CollectorRegistry()
    registry.register(guard := Guard(1, window=3, score=lambda *_: 1, on_alert=alerts.append))
    guarded = runner.with_options(compress=Compress("streaming", 0.1), guard=guard)
    ask(guarded, range(6))
    assert not alerts and 0.05 < guard.report().evicted_attention[0] < 0.2
    monkeypatch.setattr(Streaming, "score", lambda _, __, entries, *___: (entries.positions % 2).float().log())
    monkeypatch.setattr(Streaming, "ranked", lambda _, scores, *__, **___: scores)  # it now drops every other token
    ask(guarded, range(6, 12))
    assert len(alerts) == registry.get_sample_value("ucm_guard_alerts_total") == 1
    error, baseline = (
        registry.get_sample_value(f"ucm_guard_{name}", {"layer": "0"}) for name in ("errors", "baseline_errors")
    )
    assert error > 1.5 * baseline > 0


def test_a_falling_score_rolls_back_until_the_answers_are_right(runner, model):
    def score(prompt, answer):
        return answer == plain_greedy(model, prompt[0] + prompt[1], 4)

    guard = Guard(1, window=2, score=score)
    results = ask(runner.with_options(compress=Compress("keydiff", 0.95, quantize="kivi2"), guard=guard), range(20))
    assert guard.report().rollbacks >= 2 and results[-1].kv_bytes > 5 * results[0].kv_bytes
    assert score([tokens(120, 19), [7, 8, 9]], results[-1].tokens)


def test_a_share_of_requests_is_sampled_and_a_broken_score_fails_none(runner):
    ask(runner.with_options(compress=Compress("int8"), guard=(guard := Guard(0.25, seed=1))), [0] * 24)
    assert 2 <= guard.report().samples <= 12
    broken = runner.with_options(compress=Compress("int8"), guard=(guard := Guard(1, score=lambda *_: 1 / 0)))
    assert len(ask(broken, [0])[0].tokens) == 4 and guard.report().samples == 0


def test_a_stream_that_was_stopped_is_no_sample(runner):
    guarded = runner.with_options(compress=Compress("int8"), guard=(guard := Guard(1)))
    stream = guarded.stream([tokens(50), [7]], 8)
    next(stream), next(stream), stream.close()
    assert guard.report().samples == 0


def test_a_milder_setting_never_keeps_fewer_tokens(runner):
    setting, budgets = Compress("fd-kvc", max_bytes=70_000, quantize="kivi2"), []
    for _ in range(5):
        budgets.append(Cap(setting, runner._read_traits()).budget)
        setting = setting.milder()
    assert budgets == sorted(set(budgets)) and setting.quantize is None
