"""`ucm warm --server`: has a running engine compute prompts, so that their KV is stored before users come."""

import functools
import http.client
import json
import logging
import os
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from ucm.base.errors import InvalidArgumentError
from ucm.cli.requests import Request
from ucm.report.terminal import printable, progress

_log = logging.getLogger(__name__)

_LIST_TIMEOUT_S = 10
_ANSWER_TIMEOUT_S = 600
# Each would make the server do more than read the prompt.
_DROPPED_FIELDS = ("stream", "stream_options", "max_completion_tokens", "min_tokens", "n", "best_of")


class Warmed(NamedTuple):
    prompts: int
    failed_prompts: int
    prompt_tokens: int


class _RefusalError(InvalidArgumentError):
    """The server is there, and did not take one request."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """They would take the key elsewhere."""

    def redirect_request(self, *_: Any) -> None:
        return None


class Server:
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username
        except ValueError:
            is_sound = False
        if not is_sound:
            raise InvalidArgumentError("--server must be a URL with no password, such as http://localhost:8000")
        self._base = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}/v1"

    def models(self) -> list[str]:
        try:
            return [each["id"] for each in self._call("models", None, _LIST_TIMEOUT_S)["data"]]
        except (KeyError, TypeError) as error:
            raise InvalidArgumentError(f"{self._base}/models does not list models") from error

    def read(self, request: Request) -> int:
        """Returns the number of its tokens."""
        body = {name: value for name, value in request.items() if name not in _DROPPED_FIELDS} | {"max_tokens": 1}
        answer = self._call("chat/completions" if "messages" in body else "completions", body, _ANSWER_TIMEOUT_S)
        return int((answer.get("usage") or {}).get("prompt_tokens", 0))

    def _call(self, path: str, body: Request | None, timeout_s: float) -> Any:
        url, headers = f"{self._base}/{path}", {"Content-Type": "application/json"}
        if key := os.environ.get("OPENAI_API_KEY", "").strip():
            headers["Authorization"] = f"Bearer {key}"
        request = urllib.request.Request(url, None if body is None else json.dumps(body).encode(), headers)
        try:
            with urllib.request.build_opener(_NoRedirects).open(request, timeout=timeout_s) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            if error.code in (http.HTTPStatus.UNAUTHORIZED, http.HTTPStatus.FORBIDDEN):
                raise InvalidArgumentError(f"{url} wants its API key, in the variable OPENAI_API_KEY") from error
            reason = error.read(300).decode(errors="replace")
            if body and body.get("cache_salt"):  # a server may quote the request
                reason = reason.replace(body["cache_salt"], "...")
            raise _RefusalError(f"{url} answered {error.code}: {reason}") from error
        except (OSError, http.client.HTTPException, json.JSONDecodeError) as error:
            raise InvalidArgumentError(f"no server answers at {url}: {getattr(error, 'reason', error)}") from error


def warm_server(server: Server, requests: list[Request], model: str | None, concurrency: int) -> Warmed:
    served = server.models()
    requests = [{"model": model or next(iter(served), "")} | request for request in requests]
    if unknown := {request["model"] for request in requests} - set(served):
        raise InvalidArgumentError(f"the server has no model {min(unknown)!r}; it has {', '.join(map(repr, served))}")
    pool, counts = ThreadPoolExecutor(concurrency), []
    try:
        with progress("Sending prompts", len(requests)) as advance:
            for count in pool.map(functools.partial(_send, server), range(1, len(requests) + 1), requests):
                counts.append(count)
                advance(1)
    finally:
        pool.shutdown(cancel_futures=True)
    return Warmed(len(requests), counts.count(None), sum(filter(None, counts)))


def as_sent(request: Request, is_raw: bool, salt: str | None, pin_s: float) -> Request:
    """With the command's flags. What the request itself says comes first."""
    if "text" in request:
        text = request["text"]
        request = {"prompt": text} if is_raw else {"messages": [{"role": "user", "content": text}]}
    if salt:
        request = {"cache_salt": salt} | request
    if pin_s:
        parameters = request.get("kv_transfer_params", {})
        own_hints = parameters["ucm"] if isinstance(parameters.get("ucm"), dict) else {}
        request = request | {"kv_transfer_params": parameters | {"ucm": {"pin_s": pin_s} | own_hints}}
    return request


def _send(server: Server, number: int, request: Request) -> int | None:
    try:
        return server.read(request)
    except _RefusalError as error:
        _log.warning("prompt %d was refused: %s", number, printable(str(error)))
        return None
