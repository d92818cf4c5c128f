"""A folder in which a page's examples run: it has the files, models and objects that they take for granted."""

import json
import re
import shutil

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ucm
from tests.manual.parsing import has_placeholder
from tests.support.models import SMOL, tiny_model, tokens
from ucm.connectors.hf import Runner

TIER_SIZE = "256MiB"

_TIER_SIZE = re.compile(r"((?:host|disk)[-_]size[ =']+)[\d.]+[GT]i?B")
_GPU_OR_OUTSIDE = re.compile(r"""cuda|gpu[-_]size|://|\w:\d+\b|(?<![\w.])[/~]""")
_TEXT = "".join(f"Shelf {number} holds {number + 3} jars. " for number in range(20))
_TEXT_FILES = ("manual.txt", "billing.py", "manuals/one.txt", "docs/manual.md", "docs/returns.md")
_CONFIGS = ("config.json", "llama-3.1-8b.json", "gemma-3-27b/config.json")


def make_samples(folder):
    """transformers looks for a model's name as a folder first, so the tiny model takes the real ones' place."""
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    model = tiny_model(vocab_size=len(tokenizer), hidden_size=32, max_position_embeddings=8192)
    for name in (SMOL, "Qwen/Qwen3-8B"):
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    requests = (
        {"timestamp": 1000 * number, "input_length": 1024, "output_length": 9, "hash_ids": [0, 1 + number % 7]}
        for number in range(50)
    )
    files = {name: f"This is {name}. {_TEXT}" for name in _TEXT_FILES}
    files |= dict.fromkeys(_CONFIGS, model.config.to_json_string())
    files["trace.jsonl"] = "".join(json.dumps(request) + "\n" for request in requests)
    chat = {"messages": [{"role": "user", "content": _TEXT}], "usage": {"completion_tokens": 9}}
    times = (f"2025-06-02T09:00:{second:02}Z" for second in range(20))
    files["log.jsonl"] = "".join(json.dumps(chat | {"timestamp": time}) + "\n" for time in times)
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


class Scratch:
    def __init__(self, folder, samples):
        shutil.copytree(samples, folder, dirs_exist_ok=True)
        self.address = f"unix://{folder}/run/ucm.sock"
        self._folder = folder

    def adapted(self, text):
        """With this folder's paths and small tiers. None if it has a placeholder, or names a GPU or another place."""
        text = text.replace("unix:///run/ucm/ucm.sock", "\0").replace("/mnt/", "mnt/")
        if has_placeholder(text) or _GPU_OR_OUTSIDE.search(text):
            return None
        return _TIER_SIZE.sub(rf"\g<1>{TIER_SIZE}", text).replace("\0", self.address)

    def objects(self, store):
        model = AutoModelForCausalLM.from_pretrained(self._folder / SMOL)
        texts = ("document_ids", "manual_ids", "prompt_ids", "manual", "prices", "returns")
        objects = {name: tokens(100, seed) for seed, name in enumerate(texts)}
        objects |= {name: tokens(9) for name in ("question_ids", "question", "system_prompt")}
        pages = [torch.zeros(40, 8, 16, 256, dtype=torch.bfloat16) for _ in range(32)]  # of Llama 3.1 8B
        objects |= {"token_ids": tokens(640), "pages": pages, "page_ids": list(range(40))}
        return objects | {"ucm": ucm, "Runner": Runner, "model": model, "store": store}
