"""Turns cases into token ids, cut into the parts that a Runner takes."""

import bisect
import itertools
from dataclasses import dataclass
from typing import Any

from ucm.base.errors import InvalidArgumentError
from ucm.connectors import models
from ucm.evaluate.cases import Case, Dialog, Passage, Question, Reading

_CUT = "\0"  # marks where a part begins; no case holds it, and it is gone before tokenizing
_MIN_PASSAGE_TOKENS = 8

Message = dict[str, str]


@dataclass(frozen=True)
class Probe:
    """One call of a Runner. With no question, its last part is scored for perplexity."""

    parts: list[list[int]]
    question: Question | None = None
    turns_since_shift: int | None = None  # 1 is after the first turn of the new topic
    tokens_back: int | None = None  # from the answer's last mention to the question

    @property
    def tokens(self) -> int:
        return sum(map(len, self.parts))


@dataclass(frozen=True)
class Trial:
    """The probes of one case. They share text, so they are not independent samples."""

    probes: list[Probe]
    kind: str


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any
    context_tokens: int  # these two cut a passage into windows
    scored_tokens: int
    limit_tokens: int  # the model's positions

    def trial(self, case: Case) -> Trial:
        if isinstance(case, Passage):
            return Trial(self._windows(case), case.kind)
        return Trial(self._reading(case) if isinstance(case, Reading) else self._dialog(case), case.kind)

    def _reading(self, case: Reading) -> list[Probe]:
        # Among several, the first is cut from the chat template too, since it may stand elsewhere next time.
        context = _CUT * (len(case.documents) > 1) + "".join(f"{document}\n\n{_CUT}" for document in case.documents)
        return [self._ask([_user(context + question.text)], question) for question in case.questions]

    def _dialog(self, case: Dialog) -> list[Probe]:
        probes: list[Probe] = []
        history: list[Message] = []
        since_shift = None
        for turn in case.turns:
            history += [_user(_CUT * bool(history) + turn.user), {"role": "assistant", "content": turn.assistant}]
            since_shift = 1 if turn.shifts else since_shift and since_shift + 1
            probes += [self._ask([*history, _user(_CUT + each.text)], each, since_shift) for each in turn.questions]
        return probes

    def _ask(self, messages: list[Message], question: Question, turns_since_shift: int | None = None) -> Probe:
        pieces = self._render(messages, question.answer_prefix).split(_CUT)
        if models.is_far_past(self.tokenizer, pieces, self.limit_tokens):
            raise InvalidArgumentError(
                f"it needs over {2 * self.limit_tokens:,} tokens, and the model takes {self.limit_tokens:,}"
            )
        # Tokenized whole and cut afterwards: a piece on its own may begin with other tokens.
        encoded = self.tokenizer(
            "".join(pieces),
            add_special_tokens=not self.tokenizer.chat_template,
            return_offsets_mapping=True,
            verbose=False,
        )
        if "offset_mapping" not in encoded or len(pieces) < 2:
            raise InvalidArgumentError("this model's tokenizer cannot show where the question begins")
        ids, ends = encoded["input_ids"], list(itertools.accumulate((end for _, end in encoded["offset_mapping"]), max))
        cuts = [bisect.bisect_right(ends, at) for at in itertools.accumulate(map(len, pieces[:-1]))]
        parts = [ids[start:end] for start, end in itertools.pairwise([0, *cuts, len(ids)]) if start < end]
        mention = max("".join(pieces[:-1]).rfind(answer) for answer in question.answers)
        tokens_back = cuts[-1] - bisect.bisect_right(ends, mention) if mention >= 0 else None
        return Probe(parts, question, turns_since_shift, tokens_back)

    def _render(self, messages: list[Message], answer_prefix: str) -> str:
        if not self.tokenizer.chat_template:
            lines = [f"{message['role'].capitalize()}: {message['content']}" for message in messages]
            return "\n".join([*lines, f"Assistant: {answer_prefix}".rstrip()])
        flags = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
        return str(self.tokenizer.apply_chat_template(messages, **flags)) + answer_prefix

    def _windows(self, case: Passage) -> list[Probe]:
        ids = self.tokenizer.encode(case.text, add_special_tokens=False, verbose=False)
        if len(ids) < _MIN_PASSAGE_TOKENS:
            raise InvalidArgumentError(f"the text has {len(ids)} tokens, and needs at least {_MIN_PASSAGE_TOKENS}")
        begin = [token for token in self.tokenizer.encode("a")[:1] if token == self.tokenizer.bos_token_id]
        wanted = self.context_tokens + self.scored_tokens + 1  # the continuation's first token is not scored
        size = min(wanted, len(ids))
        cut = min(max(self.context_tokens * size // wanted, 1), size - 2)
        starts = range(0, len(ids) - size + 1, size)
        return [Probe([begin + ids[start : start + cut], ids[start + cut : start + size]]) for start in starts]


def _user(content: str) -> Message:
    return {"role": "user", "content": content}
