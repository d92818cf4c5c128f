"""What a task gives: cases as text. They know no tokenizer, model or setting."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Question:
    text: str
    answers: tuple[str, ...]  # any one of them is right
    answer_prefix: str = ""  # put into the model's mouth, so that a short reply is enough
    answer_leads: bool = False  # the reply must begin with the answer, so a wrong one shows at once
    needs_all: bool = False  # the reply must hold every one of the answers


@dataclass(frozen=True)
class Reading:
    documents: tuple[str, ...]  # each becomes one part of the prompt
    questions: tuple[Question, ...]
    kind: str = ""


@dataclass(frozen=True)
class Turn:
    user: str
    assistant: str
    questions: tuple[Question, ...] = ()  # asked aside after this turn; later turns do not see them
    shifts: bool = False  # the first turn of a new topic


@dataclass(frozen=True)
class Dialog:
    turns: tuple[Turn, ...]
    kind: str = ""


@dataclass(frozen=True)
class Passage:
    text: str
    kind: str = ""


Case = Reading | Dialog | Passage
