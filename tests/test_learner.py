import random

import pytest

from ucm.reuse import learner
from ucm.reuse.learner import Learner

SCOPE, OTHER_SCOPE = b"a" * 32, b"b" * 32


def text(count, seed):
    return random.Random(seed).choices(range(50_000), k=count)


@pytest.mark.parametrize("seed", range(5))
def test_each_of_two_texts_is_learned_at_its_third_place(seed):
    own, first, second = Learner(16), text(300, seed), text(400, seed + 10)
    assert own.recurring(text(7, 20) + first + second, SCOPE, []) == []
    assert own.recurring(second + text(30, 21) + first, SCOPE, []) == []
    one, other = own.recurring(text(50, 22) + second + text(20, 23) + first, SCOPE, [])
    assert 50 <= one.start < one.stop <= 450 and len(one) > 350 and len(one) % 16 == 0
    assert other.start >= 470 and len(other) > 250


def test_a_prefix_a_repeat_within_a_prompt_and_another_scope_do_not_count():
    own, document = Learner(16), text(300, 1)
    for seed in range(4):
        assert own.recurring(document + text(40, seed), SCOPE, []) == []
    assert own.recurring(text(9, 5) + document * 3, SCOPE, []) == []
    assert own.recurring(text(9, 6) + document, OTHER_SCOPE, []) == []


def test_what_is_covered_or_forgotten_is_not_learned(monkeypatch):
    own, document = Learner(16), text(400, 1)
    for seed in (2, 3):
        own.recurring(text(9, seed) + document, SCOPE, [])
    (run,) = own.recurring(text(9, 4) + document, SCOPE, [range(0), range(200, 409)])
    assert run.stop <= 200
    monkeypatch.setattr(learner, "_MOST_ANCHORS", 150)
    own.recurring(text(1000, 5), SCOPE, [])
    assert own.recurring(text(9, 6) + document, SCOPE, []) == []
