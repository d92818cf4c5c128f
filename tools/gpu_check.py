"""Runs everything that needs a real GPU: the tests, then the benchmarks. It needs no network and no model.

    python tools/gpu_check.py [--disk-path FOLDER] [--json FILE]

UCM must be installed with its hf and cuda12 or cuda13 extras, and pytest, pytest-timeout and hypothesis.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# The shape of Llama 3.2 1B. Speed does not depend on what the weights are.
MODEL_SHAPE = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}


def run(*arguments: str, capture: bool = False) -> subprocess.CompletedProcess[str]:
    print("+ python -m", *arguments, flush=True)
    stdout = subprocess.PIPE if capture else None
    return subprocess.run([sys.executable, "-m", *arguments], cwd=ROOT, stdout=stdout, text=True)


def save_random_model(folder: str) -> None:
    import torch
    import transformers

    with torch.device("cuda"):
        config = transformers.LlamaConfig(**MODEL_SHAPE)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def main() -> int:
    from ucm.transfer.cuda import why_no_cuda

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--disk-path", type=Path, help="a folder on the drive to measure")
    parser.add_argument("--json", type=Path, help="where to write the figures")
    options = parser.parse_args()
    if reason := why_no_cuda():
        sys.exit(f"Nothing was checked: {reason}.")
    disk = ["--disk-path", str(options.disk_path.resolve())] if options.disk_path else []
    run("ucm", "doctor", *disk)
    kernel_tests = [
        "tests/transfer/test_executors.py",
        "tests/compression/test_expected_attention.py",
        "tests/sparse/test_summaries.py",
    ]
    steps = [run("pytest", "-m", "gpu"), run("pytest", *kernel_tests)]
    with tempfile.TemporaryDirectory() as model:
        save_random_model(model)
        on_gpu = ["--device", "cuda", "--dtype", "bfloat16", "--model", model, "--context-tokens", "32768"]
        steps.append(
            bench := run(
                "ucm", "bench", "host", "disk", "model", "sparse-layer", *on_gpu, *disk, "--json", capture=True
            )
        )
    for figure in json.loads(bench.stdout)["figures"] if bench.returncode == 0 else []:
        beside = figure["ratio"] and f", {figure['ratio']:.2f} times {figure['baseline_name']}"
        print(f"{figure['name']}: {figure['value']:.4g} {figure['unit']}{beside or ''}")
    if options.json:
        options.json.write_text(bench.stdout)
    return int(any(step.returncode for step in steps))


if __name__ == "__main__":
    sys.exit(main())
