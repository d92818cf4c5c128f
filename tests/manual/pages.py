"""The manual's pages: their code blocks, commands, links and anchors. CONTRIBUTING.md has the convention for blocks."""

import re
import shlex
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]

_OPERATOR = re.compile(r"[();<>|&]+")
_LEAD = re.compile(r"\w+=.*|sudo|until|do|!", re.DOTALL)  # words that may stand before a program


class Command(NamedTuple):
    text: str
    output: list[str]  # the lines that the page shows behind it

    def calls(self):
        """The words of each program in the command. A redirection's file counts as a program."""
        lexer = shlex.shlex(self.text.replace("\\\n", " "), posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        calls = [[]]
        for word in lexer:
            if _OPERATOR.fullmatch(word):
                if word == ">" and calls[-1][-1:] == ["2"]:
                    calls[-1].pop()
                calls.append([])
            elif calls[-1] or not _LEAD.fullmatch(word):
                calls[-1].append(word)
        return [words for words in calls if words]


class Block(NamedTuple):
    place: str
    language: str
    needs: str | None
    text: str

    def commands(self):
        if self.language not in ("sh", "console"):
            return []
        commands, lines = [], iter(self.text.splitlines())
        for line in lines:
            if self.language == "console" and not line.startswith("$ "):
                if commands:
                    commands[-1].output.append(line)
                continue
            text = line.removeprefix("$ ")
            while not _is_whole(text):
                text += "\n" + next(lines)
            commands.append(Command(text, []))
        return commands


class Page:
    def __init__(self, path):
        self.path, self.name = path, str(path.relative_to(ROOT))
        self.tokens = MarkdownIt("commonmark").enable("table").parse(path.read_text())

    def blocks(self):
        for token in self.tokens:
            if token.type == "fence":
                language, _, mark = token.info.partition(" ")
                needs = mark.removeprefix("needs=") or None
                yield Block(f"{self.name}:{token.map[0] + 1}", language, needs, token.content)

    def calls(self):
        return [words for block in self.blocks() for command in block.commands() for words in command.calls()]

    def spans(self):
        """The code within sentences and tables."""
        return [token.content for token in self._inline() if token.type == "code_inline"]

    def links(self):
        return [token.attrs[key] for token in self._inline() for key in ("href", "src") if key in token.attrs]

    def anchors(self):
        """As GitHub makes them of headings."""
        anchors, seen = set(), Counter()
        for opening, heading in zip(self.tokens, self.tokens[1:], strict=False):
            if opening.type == "heading_open":
                text = "".join(token.content for token in heading.children)
                slug = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
                anchors.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
                seen[slug] += 1
        return anchors

    def _inline(self):
        return [child for token in self.tokens for child in token.children or []]

    def __repr__(self):
        return self.name


def _is_whole(command):
    try:
        shlex.split(command, comments=True)
    except ValueError:  # an open quote, or a backslash at the end
        return False
    return True


PAGES = [Page(path) for path in sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])]


def page(name):
    (found,) = (each for each in PAGES if each.name == name)
    return found
