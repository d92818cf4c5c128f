"""What is drafted, and how it is ranked."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ucm
from tests.support.drafts import VOCABULARY, answer, begin, chain, drafted_after, knows, text
from ucm.speculation import PMRTree

A, B, LEAD = text(60, 1), text(60, 2), text(12, 3)


def first_guesses(drafter):
    return {token: probability for token, parent, probability in drafter.draft(8, 1, 0, True)}


def test_drafts_come_from_the_request_from_responses_and_from_documents():
    tree = PMRTree()
    assert drafted_after(tree, A + A[:5]) == A[5:13]
    assert not knows(tree, A) and not knows(tree, B)

    answer(tree, LEAD, A)
    tree.add({"manual": B})

    assert knows(tree, A) and knows(tree, B)
    assert drafted_after(tree, LEAD) == A[:8]
    assert drafted_after(tree, A[-20:-3]) == A[-3:]  # and not on into the next source


def test_a_loop_is_drafted_beyond_the_end_of_the_text():
    assert drafted_after(PMRTree(), [5, 6, 7] * 4) == ([5, 6, 7] * 3)[:8]


@pytest.mark.parametrize(
    ("written", "resumed_at"),
    [([7], 21), ([7, 8, A[21]], 22), ([7, 8, 9, A[20]], 21), ([A[30]], 31)],
    ids=["replaced", "replaced by two", "inserted", "left out"],
)
def test_a_match_in_a_document_is_picked_up_after_an_edit(written, resumed_at):
    (tree := PMRTree()).add({"code": A})
    drafter = begin(tree, A[:20])

    drafter.commit(written)

    assert any(draft[:4] == A[resumed_at : resumed_at + 4] for draft in paths(drafter.draft(32, 8, 0, True)))


def paths(draft):
    found = []
    for token, parent, _ in draft:
        found.append([*(found[parent] if parent >= 0 else []), token])
    return found


@pytest.mark.parametrize(("old", "new"), [([11], [12]), ([11], [12, 13, 14]), ([11, 13, 14], [12])])
def test_a_renaming_is_applied_to_the_rest_of_the_source(old, new):
    def lines(name, start, stop):
        return [token for at in range(start, stop, 10) for token in (*A[at : at + 10], *name)]

    drafter = begin(PMRTree(), lines(old, 0, 60))

    drafter.commit(lines(new, 0, 40) + A[40:45])

    assert chain(drafter, 10 + len(new)) == A[45:50] + new + A[50:55]


def test_the_more_frequent_continuation_comes_first():
    tree = PMRTree()
    tree.add({"often": LEAD + A, "again": LEAD + A[:30], "once": LEAD + B})
    guesses = first_guesses(begin(tree, LEAD))
    assert list(guesses) == [A[0], B[0]] and sum(guesses.values()) < 1


@pytest.mark.parametrize("topic", [0, 1])
def test_the_response_to_the_closer_request_comes_first(topic):
    tree, topics = PMRTree(), [text(80, 4), text(80, 5)]
    tree.weights = tree.weights._replace(rejection_rate=0)
    for words, response in zip(topics, (A, B), strict=True):
        answer(tree, words + LEAD, response)
    assert drafted_after(tree, topics[topic][::-1] + LEAD) == (A, B)[topic][:8]


@pytest.mark.parametrize("parity", [0, 1])
def test_an_embedding_decides_what_is_close(parity):
    tree = PMRTree(embed=lambda tokens: [tokens[0] % 2, 1 - tokens[0] % 2])
    tree.add({"even": [20, *LEAD, *A], "odd": [21, *LEAD, *B]})
    assert drafted_after(tree, [30 + parity, *LEAD]) == (A, B)[parity][:8]


def test_a_source_that_was_used_lately_comes_first():
    tree = PMRTree(embed=lambda _: [1])
    tree.add({"used": LEAD + A, "unused": LEAD + B})
    assert drafted_after(tree, LEAD) == B[:8]
    for seed in range(10, 60):
        answer(tree, [1], text(3, seed))
    begin(tree, A[:20]).commit(A[20:40])
    assert drafted_after(tree, LEAD) == A[:8]


def test_a_rejected_token_falls_in_rank_for_later_requests():
    (tree := PMRTree()).add({"often": LEAD + A, "again": LEAD + A[:30], "once": LEAD + B})
    before = first_guesses(begin(tree, LEAD))
    begin(tree, LEAD).commit([100])
    assert first_guesses(begin(tree, LEAD))[A[0]] < before[A[0]]
    for _ in range(3):
        begin(tree, LEAD).commit([B[0]])
    assert list(before) == [A[0], B[0]] and list(first_guesses(begin(tree, LEAD))) == [B[0], A[0]]


def test_ids_that_the_model_lacks_are_never_drafted():
    (tree := PMRTree()).add({"foreign": [*A[:15], VOCABULARY, 2**32 - 1, *A[15:]]})
    assert drafted_after(tree, A[:12]) == A[12:15]


few_tokens = st.lists(st.integers(0, 4), min_size=1, max_size=80)


@given(few_tokens, few_tokens, st.lists(few_tokens, max_size=4), st.integers(0, 128), st.integers(0, 9), st.booleans())
def test_any_draft_is_a_tree_in_order_of_probability(document, prompt, steps, nodes, depth, branches):
    (tree := PMRTree()).add({"document": document})
    drafter = begin(tree, prompt)
    for step in steps:
        drafter.commit(step)
        answer(tree, prompt, step)

    draft = drafter.draft(nodes, depth, 0, branches)

    probabilities = [probability for _, _, probability in draft]
    assert len(draft) <= nodes and all(len(path) <= depth for path in paths(draft))
    assert probabilities == sorted(probabilities, reverse=True) and all(0 < each <= 1 for each in probabilities)
    assert len({tuple(path) for path in paths(draft)}) == len(draft)
    assert all(parent < node if branches else parent == node - 1 for node, (_, parent, _) in enumerate(draft))


@pytest.mark.parametrize(
    ("call", "hint"),
    [
        (lambda: PMRTree("three"), "did you mean 'tree'"),
        (lambda: PMRTree(max_tokens=129), "from 0 to 128"),
        (lambda: PMRTree(max_bytes="1KiB"), "from 1 MiB"),
        (lambda: PMRTree(path="drafts"), "needs a tokenizer"),
        (lambda: PMRTree(tokenizer=7), "get_vocab"),
        (lambda: PMRTree(embed=lambda _: [[1]]).add({"a": [1]}), "one vector"),
        (lambda: PMRTree.parse("tree,max_token=3"), "did you mean 'max_tokens'"),
        (lambda: PMRTree().add([A]), "map names to token ids"),
        (lambda: PMRTree().add({"a": "text"}), "sequence of numbers"),
        (lambda: PMRTree().add({"a": []}), "needs a name and tokens"),
        (lambda: PMRTree().forget("a"), "no document 'a'"),
    ],
)
def test_wrong_arguments_are_named(call, hint):
    with pytest.raises(ucm.InvalidArgumentError, match=hint):
        call()


def test_drafting_needs_no_torch():
    code = "import sys, ucm.speculation as s; s.PMRTree().add({'a': [1]}); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
