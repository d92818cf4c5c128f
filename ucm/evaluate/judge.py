"""Decides whether a reply is right, as early as its text allows."""

import re
import unicodedata

from ucm.evaluate.cases import Question

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, kana and Han: each character counts as a word
_WORD = re.compile(rf"\d+(?:\.\d+)*|[{_UNSPACED}]|[^\W\d_{_UNSPACED}]+")
_THOUSANDS_MARK = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")


def words(text: str) -> list[str]:
    return _WORD.findall(_THOUSANDS_MARK.sub("", unicodedata.normalize("NFKC", text).casefold()))


def verdict(question: Question, reply: str, has_ended: bool) -> bool | None:
    """None while further tokens could change it."""
    said, answers = words(reply), [words(answer) for answer in question.answers]
    # The last word may still grow: "31" into "317", or a free reply's "3." into "3.5". U+FFFD is half a character.
    growing = r"[\w\ufffd]\Z" if question.answer_leads else r"([\w\ufffd]|\d[.,]|\d,\d+)\Z"
    complete = said[:-1] if not has_ended and re.search(growing, reply) else said
    starts = [0] if question.answer_leads else range(len(complete))
    found = [any(complete[start : start + len(answer)] == answer for start in starts) for answer in answers]
    if all(found) if question.needs_all else any(found):
        return True
    if has_ended or (question.answer_leads and not any("".join(each).startswith("".join(said)) for each in answers)):
        return False
    return None
