import hashlib
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ucm
from tests.support.engine import SPEC, spec_with

TOKENS = list(range(48))


def test_keys_are_the_ones_that_the_format_describes():
    def digest(*parts):
        return hashlib.sha256(b"".join(len(part).to_bytes(8, "little") + part for part in parts)).digest()

    described = b'[["test","","","packed",16],[0,1,0,1],[[[0,1,2,3],[2,16,64],"float16",32,0]]]'
    key = digest(b"chain", digest(b"ucm-spec-1", described), b"tenant", b"")
    for block, ours in enumerate(SPEC.keys(TOKENS, "tenant")):
        key = hashlib.sha256(key + np.array(TOKENS[16 * block :][:16], "<u4").tobytes()).digest()
        assert ours == key


@pytest.mark.parametrize("hash_seed", ["random", "0", "1"])
def test_every_process_makes_the_same_fixed_keys(hash_seed):
    script = "import ucm; print(ucm.KVSpec('m', 2, 2, 8, 'bf16').keys(range(32))[1].hex())"
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": hash_seed})
    assert output.strip() == b"f64b4632cb3eb07e184620d8e32c4f868d9345a4c7c6315f3241cd1f0169b8de"


def test_everything_that_shapes_the_bytes_changes_the_keys():
    changes = [
        {},
        {"model": "other"},
        {"weights": "r2"},
        {"variant": "r2"},
        {"dtype": "bfloat16"},
        {"dtype": "fp8_e4m3"},
        {"dtype": "fp8_e5m2"},
        {"layout": "packed-nhd"},
        {"layout": "split"},
        {"block_tokens": 8},
        {"layers": 5},
        {"kv_heads": 4, "head_dim": 16},
        {"head_dim": 64, "value_dim": 0},
        {"tp_size": 2},
        {"tp_size": 2, "tp_rank": 1},
        {"pp_size": 2},
        {"pp_size": 2, "pp_rank": 1},
        {"groups": [ucm.LayerGroup([0, 1]), ucm.LayerGroup([2, 3], window_tokens=16)]},
    ]
    assert len({spec_with(**change).keys(TOKENS)[0] for change in changes}) == len(changes)


def test_labels_cannot_run_into_each_other():
    labels = [("X", None), (None, "X"), ("ab", "c"), ("a", "bc"), (None, None)]
    assert len({SPEC.keys(TOKENS, salt, adapter=adapter)[0] for salt, adapter in labels}) == len(labels)


def test_media_changes_the_keys_from_its_block_on():
    one, other = (SPEC.keys(TOKENS, media=[ucm.Media(20, digest)]) for digest in ("aaff", "bbff"))
    assert one[0] == other[0] == SPEC.keys(TOKENS)[0]
    assert one[1] != other[1] and one[2] != other[2]


@given(st.lists(st.integers(0, 2**32 - 1), min_size=1, max_size=70), st.data())
def test_a_token_changes_exactly_the_keys_from_its_block_on(tokens, data):
    at = data.draw(st.integers(0, len(tokens) - 1))
    changed = [*tokens[:at], tokens[at] ^ 1, *tokens[at + 1 :]]
    same = [one == other for one, other in zip(SPEC.keys(tokens), SPEC.keys(changed), strict=True)]
    assert same == [block < at // 16 for block in range(len(tokens) // 16)]


def test_a_chain_goes_on_from_its_parent():
    keys = SPEC.keys(TOKENS, "tenant")
    assert SPEC.keys(TOKENS[16:], parent=keys[0]) == keys[1:]


@pytest.mark.parametrize("wrap", [tuple, np.array, torch.tensor, lambda tokens: list(np.array(tokens))])
def test_the_container_of_the_tokens_does_not_matter(wrap):
    assert SPEC.keys(wrap(TOKENS)) == SPEC.keys(TOKENS)


@pytest.mark.parametrize("tokens", [[1, -1], [1, 2**32], [1, 1.5], [1, None], [1, True], [1, [2]]])
def test_a_bad_token_is_named(tokens):
    with pytest.raises(ucm.InvalidArgumentError, match="position 1"):
        SPEC.keys(tokens)


def test_adopted_hashes_live_under_the_spec_and_the_salt():
    adopted = [
        SPEC.adopt_keys(["h"]),
        SPEC.adopt_keys(["h"], "salt"),
        spec_with(dtype="bf16").adopt_keys(["h"]),
    ]
    assert len({keys[0] for keys in adopted}) == 3
    assert SPEC.adopt_keys([b"h"]) == adopted[0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"layers": 0}, "layers"),
        ({"kv_heads": 1.5}, "kv_heads"),
        ({"model": ""}, "model"),
        ({"dtype": "flaot16"}, "did you mean 'float16'"),
        ({"layout": "HDN"}, "layout"),
        ({"tp_rank": 1}, "tp_rank"),
        ({"block_tokens": 1 << 24}, "limit"),
        ({"groups": [ucm.LayerGroup([0, 1])]}, "exactly once"),
        ({"layout": "split", "value_dim": 0}, "value_dim"),
    ],
)
def test_a_bad_spec_is_named(change, cause):
    with pytest.raises(ucm.InvalidArgumentError, match=cause):
        spec_with(**change)
