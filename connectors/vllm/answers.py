"""Learns whose answers come back in later prompts. Many never do: a chat template drops a model's reasoning."""

from collections import OrderedDict
from dataclasses import dataclass

from ucm.connectors.vllm.keys import Chain

_REMEMBERED = 1 << 14  # answers, and openings
_ANSWERS_PER_RETURN = 4  # at most, where they count as coming back: each chat's last answer does not
_MOST_ANSWERS = 64  # older ones then count half


@dataclass
class _Habit:
    answers: float = 0
    returns: float = 0


class Answers:
    """Prompts with the same first block are taken for one application's, or one conversation's."""

    def __init__(self, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self._last_keys = OrderedDict[bytes, None]()  # of each answer that has not come back yet
        self._habits = OrderedDict[bytes, _Habit]()  # by a prompt's first key

    def note_prompt(self, chain: Chain) -> None:
        keys = chain.keys(chain.named_tokens, self._block_tokens)
        if returned := self._last_keys.keys() & keys:
            self._habit_of(keys[0]).returns += len(returned)
            for key in returned:
                del self._last_keys[key]

    def note_answer(self, chain: Chain, prompt_tokens: int, end_token: int) -> None:
        keys = chain.keys(end_token, self._block_tokens)
        if len(keys) <= prompt_tokens // self._block_tokens:
            return
        habit = self._habit_of(keys[0])
        habit.answers += 1
        if habit.answers > _MOST_ANSWERS:
            habit.answers, habit.returns = habit.answers / 2, habit.returns / 2
        self._last_keys[keys[-1]] = None
        if len(self._last_keys) > _REMEMBERED:
            self._last_keys.popitem(last=False)

    def will_return(self, chain: Chain) -> bool:
        habit = self._habits.get(chain.keys(self._block_tokens, self._block_tokens)[0])
        return habit is not None and habit.returns * _ANSWERS_PER_RETURN > habit.answers

    def _habit_of(self, first_key: bytes) -> _Habit:
        self._habits[first_key] = habit = self._habits.pop(first_key, None) or _Habit()
        if len(self._habits) > _REMEMBERED:
            self._habits.popitem(last=False)
        return habit
