"""Holds the same conversations with OpenAI-compatible servers, and reports each one's latencies and throughput.

    python tools/multi_turn.py off=http://127.0.0.1:8000 on=http://127.0.0.1:8001 --conversations 32 --turns 4

Each conversation starts with a document of its own, and grows by a question and its answer. All take a turn before
any takes its next, so a prefix is reused only if the server kept it. The servers take turns too, round by round, so
that they meet the same machine. A key is read from OPENAI_API_KEY. It needs only Python's standard library.
"""

import argparse
import json
import os
import random
import secrets
import statistics
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# Each is one token in common vocabularies.
_TEXT = "time year way day thing world life hand part child eye place work week case point home water room area money"
_WORDS = _TEXT.split()
_TIMEOUT_S = 3600
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # a proxy would be measured too

Messages = list[dict[str, str]]


class ServerError(Exception):
    pass


@dataclass(frozen=True)
class Traffic:
    conversations: int = 16
    turns: int = 4
    document_words: int = 2000
    question_words: int = 24
    answer_tokens: int = 32
    concurrency: int = 4
    rounds: int = 1  # each with new conversations


class Turn(NamedTuple):
    number: int
    ttft_s: float
    tpot_s: float | None  # None for an answer of one token
    usage: dict[str, Any]


@dataclass
class Server:
    url: str
    model: str | None = None
    extra_body: dict[str, Any] = field(default_factory=dict)
    turns: list[Turn] = field(default_factory=list)
    busy_s: float = 0.0

    def ask(self, messages: Messages, answer_tokens: int) -> None:
        """Appends the answer to `messages`."""
        body = {"model": self.model, "messages": messages, "max_tokens": answer_tokens, "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}} | self.extra_body
        started_at, text, arrivals, usage = time.perf_counter(), "", [], {}
        for chunk in self._stream(body):
            usage = chunk.get("usage") or usage
            for choice in chunk.get("choices") or []:
                delta = choice.get("delta") or {}
                # The first chunk may name the role before the prompt has been read.
                has_token = any(value for name, value in delta.items() if name != "role")
                if has_token or (choice.get("finish_reason") and not arrivals):
                    arrivals.append(time.perf_counter())
                    text += delta.get("content") or ""
        if not arrivals:
            raise ServerError(f"{self.url} sent no token")
        gaps = usage.get("completion_tokens", len(arrivals)) - 1
        tpot_s = (arrivals[-1] - arrivals[0]) / gaps if gaps > 0 and len(arrivals) > 1 else None
        self.turns.append(Turn(len(messages) // 2, arrivals[0] - started_at, tpot_s, usage))
        messages.append({"role": "assistant", "content": text})

    def warm_up(self) -> None:
        self.model = self.model or json.loads(b"".join(self._lines("models", None)))["data"][0]["id"]
        self.ask([{"role": "user", "content": _words(random.Random(), 64)}], 2)
        self.turns.clear()

    def report(self) -> dict[str, Any]:
        def tokens(name: str) -> int:
            return sum(turn.usage.get(name, 0) for turn in self.turns)

        details = [turn.usage.get("prompt_tokens_details") or {} for turn in self.turns]
        return {
            "requests": len(self.turns),
            "requests_per_s": len(self.turns) / self.busy_s,
            "prompt_tokens": tokens("prompt_tokens"),
            "cached_tokens": sum(each.get("cached_tokens") or 0 for each in details),
            "output_tokens": tokens("completion_tokens"),
            "ttft_ms": _percentiles_ms([turn.ttft_s for turn in self.turns]),
            "first_turn_ttft_ms": _percentiles_ms([turn.ttft_s for turn in self.turns if not turn.number]),
            "later_turn_ttft_ms": _percentiles_ms([turn.ttft_s for turn in self.turns if turn.number]),
            "tpot_ms": _percentiles_ms([turn.tpot_s for turn in self.turns if turn.tpot_s is not None]),
        }

    def _stream(self, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        for line in self._lines("chat/completions", json.dumps(body).encode()):
            if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                if error := (chunk := json.loads(data)).get("error"):
                    raise ServerError(f"{self.url} answered {error}")
                yield chunk

    def _lines(self, path: str, data: bytes | None) -> Iterator[bytes]:
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {key}"} if (key := os.environ.get("OPENAI_API_KEY")) else {}
        url = f"{self.url.rstrip('/').removesuffix('/v1')}/v1/{path}"
        try:
            with _HTTP.open(urllib.request.Request(url, data, headers), timeout=_TIMEOUT_S) as reply:
                yield from reply
        except urllib.error.HTTPError as error:
            raise ServerError(f"{url} answered {error.code}: {error.read(500).decode(errors='replace')}") from error
        except (OSError, ValueError) as error:
            raise ServerError(f"cannot reach {url}: {error}") from error


def compare(servers: dict[str, Server], traffic: Traffic) -> dict[str, dict[str, Any]]:
    for server in servers.values():
        server.warm_up()
    for number in range(traffic.rounds):
        seed = secrets.randbits(64)  # or a second run would hit what the first one stored
        for server in list(servers.values())[:: -1 if number % 2 else 1]:
            _converse(server, traffic, random.Random(seed))
    return {name: server.report() for name, server in servers.items()}


def print_reports(reports: dict[str, dict[str, Any]]) -> None:
    print(f"{'':34}" + "".join(f"{name:>26}" for name in reports))
    for figure in next(iter(reports.values())):
        values = [report[figure] for report in reports.values()]
        label = f"{figure} P50/P90/P99" if figure.endswith("_ms") else figure
        print(f"{label:34}" + "".join(f"{_cell(value):>26}" for value in values))


def _converse(server: Server, traffic: Traffic, dice: random.Random) -> None:
    conversations: list[Messages] = [[] for _ in range(traffic.conversations)]
    started_at = time.perf_counter()
    with ThreadPoolExecutor(traffic.concurrency) as pool:
        for turn in range(traffic.turns):
            for messages in conversations:
                document = "" if turn else f"Read this: {_words(dice, traffic.document_words)}\n"
                question = f"Write a long story with these words: {_words(dice, traffic.question_words)}"
                messages.append({"role": "user", "content": document + question})
            list(pool.map(lambda messages: server.ask(messages, traffic.answer_tokens), conversations))
    server.busy_s += time.perf_counter() - started_at


def _words(dice: random.Random, count: int) -> str:
    return " ".join(dice.choices(_WORDS, k=count))


def _percentiles_ms(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    cuts = statistics.quantiles(seconds * (2 if len(seconds) == 1 else 1), n=100, method="inclusive")
    return {f"p{share}": 1e3 * cuts[share - 1] for share in (50, 90, 99)}


def _cell(value: Any) -> str:
    if isinstance(value, dict):
        return " / ".join(f"{each:.1f}" for each in value.values())
    return f"{value:.4g}" if isinstance(value, float) else "-" if value is None else str(value)


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("servers", nargs="+", metavar="[NAME=]URL")
    for name, default in vars(Traffic()).items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=_positive, default=default, help=f"default {default}")
    parser.add_argument("--model", help="by default, the first that a server lists")
    parser.add_argument("--ignore-eos", action="store_true", help="full-length answers, on vLLM and SGLang")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    extra_body = {"ignore_eos": True} if options.ignore_eos else {}
    named = [given.partition("=") for given in options.servers]
    servers = {name: Server(url or name, options.model, extra_body) for name, _, url in named}
    try:
        reports = compare(servers, Traffic(**{name: getattr(options, name) for name in vars(Traffic())}))
    except ServerError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    if options.json:
        print(json.dumps(reports, indent=2))
    else:
        print_reports(reports)
    return 0


if __name__ == "__main__":
    sys.exit(main())
