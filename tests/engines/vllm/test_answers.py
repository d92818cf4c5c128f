"""Generated blocks in a store that is too small for all. It has room for 21 blocks."""

from tests.engines.vllm.engine import BLOCK
from tests.support.models import tokens

SMALL = {"host_size": "1MiB", "load_when": "always"}


def test_answers_that_never_come_back_push_out_no_prompt(start):
    engine, prompts = start(options=SMALL), [tokens(3 * BLOCK, seed) for seed in range(3)]
    for prompt, blocks in zip(prompts, (4, 4, 12), strict=True):
        engine.ask(prompt, blocks * BLOCK + 1)
    assert engine.counted("ucm_saved_tokens") > 21 * BLOCK
    assert [engine.ask([*prompt, 7], 1)[1] for prompt in prompts] == [3 * BLOCK] * 3


def test_answers_that_an_application_resends_outlast_old_prompts(start):
    engine, system = start(options=SMALL | {"policy": "lru"}), tokens(BLOCK)

    def answer_hits(seed):
        prompt = system + tokens(BLOCK, seed)
        answer, _ = engine.ask(prompt, BLOCK + 1)
        engine.ask(tokens(3 * BLOCK, 100 + seed), 1)  # from elsewhere; the store must make room for it
        return engine.ask(prompt + answer, 1)[1] == 3 * BLOCK

    for seed in range(2):
        engine.ask(tokens(12 * BLOCK, 50 + seed), 1)
    assert [answer_hits(seed) for seed in (1, 2, 3)] == [False, True, True]
