"""Compares the entries that UCM keeps with those that kvpress 0.5.5 keeps, on one text.

    python -m venv build/kvpress && build/kvpress/bin/pip install torch==2.13.0 kvpress==0.5.5
    python tools/kvpress_agreement.py build/kvpress/bin/python

kvpress needs an older transformers, so this file runs itself in that environment too.
"""

import json
import subprocess
import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 600
RATIO = 0.5
LEAST_AGREEMENT = 0.995  # the rest is near ties, which rounding decides

Kept = list[list[list[int]]]  # positions, by layer and KV head


def theirs(model: torch.nn.Module, tokens: list[int]) -> dict[str, Kept]:
    import kvpress

    def expected() -> object:
        return kvpress.ExpectedAttentionPress(RATIO, epsilon=0.005)

    presses = {
        "expected-attention,heads=uniform": expected(),
        "expected-attention": kvpress.AdaKVPress(expected(), alpha_safeguard=0.5),
        "keydiff": kvpress.KeyDiffPress(RATIO),
        "snapkv": kvpress.SnapKVPress(RATIO),
        "snapkv,layers=pyramid": kvpress.PyramidKVPress(RATIO),
        "streaming": kvpress.StreamingLLMPress(RATIO),
        "kvzip": kvpress.KVzipPress(RATIO),
    }
    model(input_ids=torch.tensor([tokens]), past_key_values=(whole := DynamicCache()))
    found = {}
    for name, press in presses.items():
        with press(model):
            model(input_ids=torch.tensor([tokens]), past_key_values=(cache := DynamicCache()))
        found[name] = []
        for layer, own, full in zip(model.model.layers, cache.layers, whole.layers, strict=True):
            # Some presses gather the keys, and the others only note which to mask.
            distances = torch.cdist(own.keys[0], full.keys[0], compute_mode="donot_use_mm_for_euclid_dist")
            kept = [set(head) for head in distances.argmin(-1).tolist()]
            for _, head, position in zip(*getattr(layer.self_attn, "masked_key_indices", None) or [], strict=True):
                kept[head].discard(int(position))
            layer.self_attn.masked_key_indices = None
            found[name].append([sorted(head) for head in kept])
    return found


def compare(model: torch.nn.Module, tokens: list[int], their_python: str) -> bool:
    import ucm
    from ucm.compression import Compress
    from ucm.connectors.hf import Runner

    found, agrees = json.loads(subprocess.check_output([their_python, __file__, "--theirs"]).splitlines()[-1]), True
    with ucm.open(host_size="256MiB") as store:
        runner = Runner(model, store)
        for name, layers in found.items():
            cache = runner.with_options(compress=Compress.parse(f"{name},ratio={RATIO}")).cache([*tokens, 1], salt=name)
            pairs = [pair for n, heads in enumerate(layers) for pair in zip(heads, cache.positions(n), strict=True)]
            shared, most = sum(len({*a} & {*b}) for a, b in pairs), max(sum(len(p[n]) for p in pairs) for n in (0, 1))
            print(f"{name:36}{shared:,} of {most:,} entries are the same ({shared / most:.3%})")
            agrees &= shared >= LEAST_AGREEMENT * most
    return agrees


def main(argument: str) -> int:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    messages = [{"role": "user", "content": topics["execmodel"]}]
    tokens = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(messages, return_dict=False)[:TOKENS]
    with torch.no_grad():
        if argument != "--theirs":
            return int(not compare(model, tokens, argument))
        print(json.dumps(theirs(model, tokens)))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
