"""Drives a PMRTree as an engine does, with no model."""

import random

VOCABULARY = 50_000


def text(count, seed=0):
    """Texts of different seeds share no two tokens in a row, in practice."""
    return random.Random(seed).sample(range(1, VOCABULARY), count)


def begin(tree, prompt, salt=None):
    return tree.new_drafter(prompt, VOCABULARY, salt)


def chain(drafter, count=8):
    return [token for token, _, _ in drafter.draft(count, count, 0, False)]


def drafted_after(tree, prompt, salt=None):
    return chain(begin(tree, prompt, salt))


def answer(tree, prompt, tokens, salt=None):
    drafter = begin(tree, prompt, salt)
    drafter.commit(tokens)
    drafter.remember()


def knows(tree, tokens, salt=None):
    return drafted_after(tree, tokens[:12], salt) == tokens[12:20]
