"""What the tests of chunk reuse and of compressed contexts share."""

from vllm import SamplingParams

from tests.engines.vllm.engine import greedy


def wishing(count=4, **wishes):
    """Greedy, with the log-probability of each token."""
    sampling: SamplingParams = greedy(count)
    sampling.logprobs, sampling.extra_args = 0, {"kv_transfer_params": {"ucm": wishes}}
    return sampling


def ask(engine, prompt, count=4, lora=None, cache_salt=None, **wishes):
    salt = {"cache_salt": cache_salt} if cache_salt else {}
    return engine.ask(prompt, sampling=wishing(count, **wishes), lora=lora, **salt)


def last_log_probs(engine):
    output = [*engine.outputs.values()][-1].outputs[0]
    return [step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)]
