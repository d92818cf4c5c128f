import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from tests.planner.test_size_models import BASE, GQA, LLAMA
from ucm.base.errors import InvalidArgumentError
from ucm.base.sizes import GIB
from ucm.base.spec import KVSpec
from ucm.cli.size import size
from ucm.planner.accelerators import ACCELERATORS, find_accelerator
from ucm.planner.numbers import parse_count

WINDOWED = LLAMA | {"sliding_window": 32, "sliding_window_pattern": 4}


@pytest.fixture
def run(tmp_path):
    def run(config, flags="--tokens 100 --json"):
        path = tmp_path / "model.json"
        path.write_bytes(config if isinstance(config, bytes) else json.dumps(config).encode())
        result = CliRunner().invoke(size, [str(path), *flags.split()], catch_exceptions=False)
        return json.loads(result.stdout) if "--json" in flags else result.output

    return run


def test_live_stored_and_wasted_bytes(run):
    report = run(WINDOWED)
    assert report["kv_bytes"] == (3 * 32 + 100) * GQA * 2
    assert report["stored_bytes"] == 400 * GQA * 2
    # Tokens 68 to 99 touch three blocks of 16, and 100 tokens take seven.
    assert report["paging_waste_bytes"] == (3 * 16 + 12) * GQA * 2


@pytest.mark.parametrize(("ratio", "kept"), [("0.9", 10), ("25%", 75), ("0.999", 1)])
def test_compression_leaves_windows_alone(run, ratio, kept):
    report = run(WINDOWED, f"--tokens 100 --kv-dtype float8_e4m3fn --compression {ratio} --json")
    assert report["kv_bytes"] == (3 * 32 + kept) * GQA


def test_the_fullest_rank_decides_how_many_sequences_fit(run):
    report = run(WINDOWED, "--tokens 1M --tp 4 --pp 2 --accelerator H100 --weight-size 16GiB --json")
    fullest = (32 + 2**20) * 16 * 2
    assert report["kv_bytes_per_rank"] == fullest
    assert report["kv_bytes_all_ranks"] == 2 * report["kv_bytes"]
    assert report["accelerator"]["sequences"] == (72 - 2) * GIB // fullest


def test_the_store_keeps_whole_blocks_and_a_hit_reads_only_a_windows_end(run):
    store = run(WINDOWED)["store"]
    assert store["saved_bytes"] == 4 * 96 * GQA * 2
    assert store["read_bytes"] == (3 * 32 + 96) * GQA * 2


def test_a_latent_is_stored_once_and_crosses_every_link(run):
    one, eight = (
        run(BASE | {"kv_lora_rank": 20, "qk_rope_head_dim": 4}, f"--tokens 96 --tp {tp} --json") for tp in (1, 8)
    )
    assert one["store"] == eight["store"] and eight["store"]["link_bytes"] == 96 * 4 * 24 * 2
    assert eight["stored_bytes_all_ranks"] == one["stored_bytes"] == eight["kv_bytes_all_ranks"] // 8


def test_scarce_heads_are_stored_by_each_rank(run):
    store = run(LLAMA, "--tokens 96 --tp 8 --json")["store"]
    assert store["saved_bytes"] == 8 * store["link_bytes"] == 4 * (96 * 4 * GQA * 2)


def test_codecs_and_draft_layers_count(run):
    spec = KVSpec("model", layers=5, kv_heads=2, head_dim=8, dtype="bf16", codec="int8")
    assert (
        run(LLAMA, "--tokens 96 --codec int8 --draft-layers 1 --json")["store"]["saved_bytes"] == 6 * spec.block_bytes
    )
    with pytest.raises(InvalidArgumentError, match="in fp8 cannot have one"):
        run(LLAMA, "--codec int8 --kv-dtype fp8")


def test_the_table_says_what_is_an_estimate_or_unknown(run):
    assert "an estimate" in run(LLAMA, "--tokens 100")
    assert "unknown" in run(BASE, "--tokens 100 --accelerator t4").splitlines()[-2]
    assert " 0 " in run(LLAMA, "--tokens 100 --accelerator t4 --weight-size 1TB").splitlines()[-1]


def test_the_length_defaults_to_the_models_limit(run):
    assert run(BASE | {"max_position_embeddings": 77}, "--json")["tokens"] == 77
    assert "give --tokens" in run(BASE, "")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_people_save_them(run, encoding):
    text = json.dumps({name: str(value) for name, value in WINDOWED.items()}, indent=2).replace("\n", "\r\n\r\n")
    assert run(text.encode(encoding)) == run(WINDOWED)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\r\n"a": 1,\r\n"b" 2}', r"model\.json, line 3"),
        (b"", "line 1"),
        (b"[]", "JSON object"),
        (b'{"a":' * 40 + b"1" + b"}" * 40, "nested"),
        (b"[" * 100_000, "nested"),
    ],
    ids=["broken", "empty", "list", "deep", "very deep"],
)
def test_broken_files(run, content, message):
    with pytest.raises(InvalidArgumentError, match=message):
        run(content)


@pytest.mark.parametrize(
    "flags", ["--tokens 0", "--compression 1", "--compression nan", "--kv-dtype fp7", "--pp 5", "--accelerator h1"]
)
def test_wrong_flags(run, flags):
    with pytest.raises(InvalidArgumentError):
        run(LLAMA, flags)


def test_counts():
    assert {parse_count("n", value) for value in ("128k", " 128 K", "131,072", "0.125M", 131072.0)} == {131072}
    for value in ("1.5", "1,5", "-1", "", "1e99", True, None, float("inf")):
        with pytest.raises(InvalidArgumentError, match="n must be"):
            parse_count("n", value)


def test_accelerators_by_the_names_that_drivers_report():
    names = {"NVIDIA H100 80GB HBM3": "h100", "A100-SXM4-40GB": "a100-40gb", "Ascend910B3": "ascend-910b"}
    names |= {"AMD Instinct MI300X": "mi300x", "h200 141gb": "h200"} | {name: name for name in ACCELERATORS}
    assert {name: find_accelerator(name).name for name in names} == names


def test_it_imports_neither_torch_nor_transformers(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    command = [sys.executable, "-X", "importtime", "-m", "ucm", "size", str(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported and not imported & {"torch", "transformers", "huggingface_hub"}
