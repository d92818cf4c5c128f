"""Replays chats through `vllm serve` with UCM on a CPU, and compares its hits and first tokens with `ucm simulate`.

    build/engines/vllm/bin/python tools/planner_check.py FOLDER [--seed N] [--drop-answers] [--compare-only]

The simulation is told the engine's settings, the output of `ucm bench`, and the times of a few lone
prompts. FOLDER gets these, the traces and each request's result. The status is 1 if a prediction is too far off.
"""

import argparse
import http.client
import json
import math
import os
import random
import signal
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tomli_w
from gpu_check_models import TINY
from vllm_engine import model_folder, token_bytes

from ucm.cli.options import scratch_folder

sys.path.insert(0, str(Path(__file__).parents[1]))

_MODEL = TINY | {
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 64,
}
_BLOCK_TOKENS = 32
_STEP_TOKENS = 2048  # vLLM's default for a server on a CPU
_CONTEXT_TOKENS = 2048
_GPU_SIZE = 8192 * token_bytes(_MODEL)
_TIERS = {"host_size": "128MiB", "disk_size": "256MiB"}
# Cached and new tokens. The cached ones are the start of the last prompt that had none.
_PREFILLS = ((0, 1), (0, 128), (0, 384), (0, 1024), (1024, 1), (768, 256))
_PREFILL_ROUNDS = 5  # before each load and after it, since a shared machine's speed drifts
_LATER_TOKENS = 6  # of the prompts with one new token: each is a bare step
_PAUSE_S = 0.05  # for a prompt's save to end
# The share of the time that the requests' own work takes, by the simulation. Steps' fixed costs come on top.
_LOADS = {"light": 0.4, "heavy": 0.7}
_MOST_HIT_ERROR, _MOST_TIME_ERROR = 0.02, 0.2


class Request(NamedTuple):
    arrival: float  # in mean times between requests
    prompt: list[int]
    answer: list[int]  # one token over and over, which the engine is made to give


class Result(NamedTuple):
    first_token_s: float
    last_token_s: float
    cached_tokens: int


def chats(requests: int, rng: random.Random, drops_answers: bool) -> list[Request]:
    """Chats start at random on one of four system prompts, and have four turns on average."""

    def tokens(median: int) -> list[int]:
        length = min(3 * median, math.ceil(rng.lognormvariate(math.log(median), 0.5)))
        return rng.choices(range(_MODEL["vocab_size"]), k=length)

    system_prompts, made, start = [tokens(200) for _ in range(4)], [], -200.0
    while (start := start + rng.expovariate(1 / 4)) < 2 * requests:
        prompt, arrival = rng.choice(system_prompts), start
        for _ in range(rng.randint(1, 7)):
            prompt = prompt + tokens(160)
            answer = [rng.randrange(_MODEL["vocab_size"])] * len(tokens(8))
            if len(prompt) + len(answer) > _CONTEXT_TOKENS:
                break
            made.append(Request(arrival, prompt, answer))
            prompt = prompt if drops_answers else prompt + answer
            arrival += 15 + rng.lognormvariate(math.log(20), 1)
    return sorted(request for request in made if request.arrival >= 0)[:requests]


def write_trace(path: Path, requests: list[Request], gap_s: float) -> None:
    with path.open("w") as file:
        for arrival, prompt, answer in requests:
            ids = [hash(tuple(prompt[at : at + _BLOCK_TOKENS])) % 2**53 for at in range(0, len(prompt), _BLOCK_TOKENS)]
            lengths = {"input_length": len(prompt), "output_length": len(answer), "block_size": _BLOCK_TOKENS}
            print(json.dumps({"timestamp": round(arrival * gap_s * 1000), **lengths, "hash_ids": ids}), file=file)


def ask(port: int, prompt: list[int], answer: list[int]) -> Result:
    body = {"prompt": prompt, "max_tokens": len(answer), "allowed_token_ids": answer[:1], "ignore_eos": True}
    body |= {"temperature": 0, "return_token_ids": True, "stream": True, "stream_options": {"include_usage": True}}
    connection, sent_at = http.client.HTTPConnection("127.0.0.1", port, timeout=120), time.perf_counter()
    connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
    reply = connection.getresponse()
    if reply.status != 200:
        raise RuntimeError(reply.read().decode())
    events = [(time.perf_counter() - sent_at, line) for line in reply if line.startswith(b"data: {")]
    connection.close()
    details = json.loads(events[-1][1].removeprefix(b"data: "))["usage"].get("prompt_tokens_details") or {}
    return Result(events[0][0], events[-1][0], details.get("cached_tokens", 0))


def lone_prompts(port: int, rng: random.Random) -> list[tuple[tuple[int, int], Result]]:
    results, earlier = [], list[int]()
    for cached, new in _PREFILLS * _PREFILL_ROUNDS:
        prompt = earlier[:cached] + rng.choices(range(_MODEL["vocab_size"]), k=new)
        earlier = earlier if cached else prompt
        results.append(((cached, new), ask(port, prompt, [0] * (1 + _LATER_TOKENS * (new == 1)))))
        time.sleep(_PAUSE_S)
    return results


def write_speeds(path: Path, results: list[tuple[tuple[int, int], Result]]) -> None:
    """What a first token takes beyond a bare step is outside the engine. What a step takes longer is reading KV."""
    first_s, step_s = {}, {}
    for lengths in _PREFILLS:
        own = [result for each, result in results if each == lengths]
        first_s[lengths] = statistics.median(each.first_token_s for each in own)
        step_s[lengths] = statistics.median(each.last_token_s - each.first_token_s for each in own) / _LATER_TOKENS
    speeds = {
        "prefill_times": ", ".join(f"{cached}+{new}={seconds:.4f}" for (cached, new), seconds in first_s.items()),
        "overhead_s": max(0.0, round(first_s[0, 1] - step_s[0, 1], 4)),
        "memory_bytes_per_s": round(1024 * token_bytes(_MODEL) / max(1e-6, step_s[1024, 1] - step_s[0, 1])),
    }
    path.write_text(tomli_w.dumps(speeds))


def send_on_time(port: int, requests: list[Request], gap_s: float) -> list[Result]:
    """No request waits for another's answer."""
    with ThreadPoolExecutor(len(requests)) as senders:
        start_s, sent = time.perf_counter(), []
        for arrival, prompt, answer in requests:
            time.sleep(max(0, start_s + arrival * gap_s - time.perf_counter()))
            sent.append(senders.submit(ask, port, prompt, answer))
        return [each.result() for each in sent]


def ucm_json(*arguments: object) -> str:
    command = [sys.executable, "-m", "ucm", *map(str, arguments), "--json"]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def measure(folder: Path, count: int, seed: int, drops_answers: bool) -> None:
    from tests.engines.servers import ENVIRONMENT, EngineServer

    os.environ.update(ENVIRONMENT)
    from tests.engines.vllm.engine import serve_command  # it imports vLLM, which takes long

    (folder / "bench.json").write_text(ucm_json("bench", "host", "disk", "--size", "128MiB", "--rounds", 1))
    rng = random.Random(seed)
    with scratch_folder() as scratch:
        os.environ["XDG_RUNTIME_DIR"] = str(scratch)  # so that the engine joins no daemon that serves users
        command = serve_command(
            model_folder(folder, _MODEL),
            _TIERS | {"disk_path": str(scratch / "store")},
            load_format="dummy",
            skip_tokenizer_init=True,
            max_model_len=_CONTEXT_TOKENS,
            kv_cache_memory_bytes=_GPU_SIZE,
        )
        with EngineServer(folder, command) as server:
            after = lone_prompts(server.port, rng)
            for load, busy_share in _LOADS.items():
                before, requests = after, chats(count, rng, drops_answers)
                write_speeds(folder / f"{load}-speeds.toml", before)
                write_trace(folder / f"{load}.jsonl", requests, gap_s=1)
                gap_s = simulated(folder, load, drops_answers)["busy_shares"]["gpu"] / busy_share
                write_trace(folder / f"{load}.jsonl", requests, gap_s)
                results = send_on_time(server.port, requests, gap_s)
                (folder / f"{load}-results.json").write_text(json.dumps(results))
                after = lone_prompts(server.port, rng)
                write_speeds(folder / f"{load}-speeds.toml", before + after)


def simulated(folder: Path, load: str, drops_answers: bool) -> Any:
    flags = {"model": folder / "model", "kv_dtype": "fp32", "replicas": 1, "step_tokens": _STEP_TOKENS}
    flags |= {"gpu_size": _GPU_SIZE, "gpu_policy": "lru", **_TIERS}
    arguments = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    arguments += [f"--hardware={folder / name}" for name in ("bench.json", f"{load}-speeds.toml")]
    arguments += [] if drops_answers else ["--answers-return"]
    return json.loads(ucm_json("simulate", folder / f"{load}.jsonl", *arguments))


def compare(folder: Path, load: str, drops_answers: bool) -> bool:
    predicted = simulated(folder, load, drops_answers)
    results = [Result(*each) for each in json.loads((folder / f"{load}-results.json").read_text())]
    prompt_tokens = sum(json.loads(line)["input_length"] for line in (folder / f"{load}.jsonl").open())
    hit_ratio = sum(each.cached_tokens for each in results) / prompt_tokens
    error = predicted["token_hit_ratio"] - hit_ratio
    print(f"\n{load}: {len(results)} requests in {predicted['trace']['duration_s']:.0f} s")
    print(f"{'':24}{'vLLM':>10}{'simulated':>12}{'error':>10}")
    print(f"{'tokens hit, %':24}{100 * hit_ratio:10.1f}{100 * predicted['token_hit_ratio']:12.1f}{100 * error:+10.1f}")
    is_close = abs(error) <= _MOST_HIT_ERROR
    for rank in (50, 90):
        real_s, model_s = np.percentile([each.first_token_s for each in results], rank), predicted["ttft_s"][f"p{rank}"]
        error = model_s / real_s - 1
        print(f"{f'P{rank} first token, ms':24}{1000 * real_s:10.0f}{1000 * model_s:12.0f}{error:+10.0%}")
        is_close &= abs(error) <= _MOST_TIME_ERROR
    return bool(is_close)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--requests", type=int, default=200, help="at each load")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--drop-answers", action="store_true", help="no prompt repeats an answer")
    parser.add_argument("--compare-only", action="store_true", help="use what FOLDER has from an earlier run")
    options = parser.parse_args()
    if not options.compare_only:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped too
        options.folder.mkdir(parents=True, exist_ok=True)
        measure(options.folder, options.requests, options.seed, options.drop_answers)
    verdicts = [compare(options.folder, load, options.drop_answers) for load in _LOADS]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
