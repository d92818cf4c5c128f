"""Finds the prompt and the answer in a logged request. Its errors never quote them."""

import hashlib
import json
from typing import Any, NamedTuple

from ucm.base.errors import InvalidArgumentError

PROMPT_FIELDS = ("prompt_token_ids", "input_ids", "messages", "prompt", "input", "text_input", "text")

_REQUEST_NESTS = ("body", "request", "request_body", "payload", "kwargs")
_RESPONSE_NESTS = ("response", "response_body", "body", "usage")
_ANSWER_FIELDS = ("output", "output_text", "completion", "response", "answer")
_TEMPLATE_FIELDS = ("tools", "documents", "reasoning_effort", "add_generation_prompt", "continue_final_message")
_MAX_NESTING = 3


class Chat(NamedTuple):
    messages: list[dict[str, Any]]  # with text for their content
    options: dict[str, Any]  # for the template
    has_media: bool


Prompt = Chat | str | list[int]


def request_in(record: dict[str, Any]) -> dict[str, Any] | None:
    """The object with the prompt, which a gateway's log or a batch file wraps in another."""
    return next((each for each in _nests(record, _REQUEST_NESTS) if _prompt_field(each)), None)


def responses_in(record: dict[str, Any]) -> list[dict[str, Any]]:
    """The objects that may tell of the answer, outermost first."""
    return _nests(record, _RESPONSE_NESTS)


def prompts_of(request: dict[str, Any]) -> list[Prompt]:
    """A request for completions may have several."""
    name = _prompt_field(request)
    value = request[name]
    if name.endswith(("ids", "messages")):
        value = _unquoted(value)
    if isinstance(value, str) and name != "messages":
        return [_chat(request, [{"role": "user", "content": value}])] if "instructions" in request else [value]
    if isinstance(value, list) and value:
        if all(isinstance(item, dict) for item in value):
            return [_chat(request, value)]
        if _is_tokens(value):
            return [value]
        if name != "messages" and all(isinstance(item, str) or _is_tokens(item) for item in value):
            return list(value)
    kinds = "a list of objects" if name == "messages" else "text, a list of token ids or a list of messages"
    raise InvalidArgumentError(f"{name} must be {kinds}")


def answer_of(responses: list[dict[str, Any]]) -> str:
    for response in responses:
        choices = response.get("choices")
        if isinstance(choices, list) and choices and isinstance(choice := choices[0], dict):
            message = choice.get("message")
            text = message.get("content") if isinstance(message, dict) else choice.get("text")
            return text if isinstance(text, str) else ""
        for name in _ANSWER_FIELDS:
            if isinstance(text := _unquoted(response.get(name)) if name == "response" else response.get(name), str):
                return text
    return ""


def _prompt_field(record: dict[str, Any]) -> str:
    return next((name for name in PROMPT_FIELDS if isinstance(record.get(name), str | list)), "")


def _nests(record: dict[str, Any], names: tuple[str, ...]) -> list[dict[str, Any]]:
    found, level = [record], [record]
    for _ in range(_MAX_NESTING):
        values = (_unquoted(outer[name]) for outer in level for name in names if name in outer)
        level = [value for value in values if isinstance(value, dict)]
        found += level
    return found


def _unquoted(value: Any) -> Any:
    """Logs often hold JSON as a string."""
    if not isinstance(value, str) or not value.lstrip().startswith(("{", "[")):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def _is_tokens(value: object) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {int} and min(value) >= 0 and max(value) < 1 << 32


def _chat(request: dict[str, Any], messages: list[dict[str, Any]]) -> Chat:
    if opening := request.get("system") or request.get("instructions"):
        messages = [{"role": "system", "content": opening}, *messages]
    options = {name: _unquoted(request[name]) for name in _TEMPLATE_FIELDS if request.get(name) is not None}
    if isinstance(own := request.get("chat_template_kwargs"), dict):
        options |= own
    media: list[object] = []
    return Chat([_plain_message(message, media) for message in messages], options, bool(media))


def _plain_message(message: dict[str, Any], media: list[object]) -> dict[str, Any]:
    """As vLLM hands it to a template. An item with no role, such as a function's result, stands as its JSON."""
    if "role" not in message:
        return {"role": "user", "content": json.dumps(message, ensure_ascii=False)}
    content = message.get("content")
    parts = content if isinstance(content, list) else [] if content is None else [content]
    plain = message | {"content": "\n".join(_part_text(part, media) for part in parts)}
    if (calls := plain.pop("tool_calls", None)) and isinstance(calls, list):
        plain["tool_calls"] = [_plain_call(call) for call in calls]
    return plain


def _part_text(part: Any, media: list[object]) -> str:
    """A picture or a sound stands as a digest, so that prompts part where theirs differ."""
    if not isinstance(part, dict):
        return str(part)
    if isinstance(part.get("text"), str):
        return str(part["text"])
    # Clients move this mark from turn to turn, and the model never sees it.
    saved = json.dumps({name: value for name, value in part.items() if name != "cache_control"}, ensure_ascii=False)
    if not any(kind in str(part.get("type")) for kind in ("image", "audio", "video", "file", "document")):
        return saved
    media.append(part)
    return hashlib.blake2b(saved.encode(errors="replace"), digest_size=8).hexdigest()


def _plain_call(call: Any) -> Any:
    if not isinstance(call, dict) or not isinstance(function := call.get("function"), dict):
        return call
    arguments = _unquoted(function.get("arguments"))
    return call | {"function": function | {"arguments": arguments if isinstance(arguments, dict) else {}}}
