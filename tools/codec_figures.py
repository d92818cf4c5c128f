"""The figures of docs/measurements/codecs.md: `python tools/codec_figures.py speed`, or `quality`."""

import argparse
import math
import statistics
import time
from pydoc_data.topics import topics

import torch

import ucm
from ucm.base.codec import FORMATS

CODECS = [None, *FORMATS]


def speed(device, blocks=128, rounds=7):
    """Llama 3.1 8B's pages, to and from the host tier. Rates count the engine's bytes."""
    pages = list(torch.randn(32, blocks, 8, 16, 256, dtype=torch.bfloat16, device=device))
    plain_bytes = sum(layer.nbytes for layer in pages)
    for codec in CODECS:
        spec = ucm.KVSpec("figures", 32, 8, 128, "bfloat16", codec=codec)
        keys, rates = spec.keys(range(blocks * 16)), {"save": [], "load": []}
        with ucm.open(host_size=2 * plain_bytes) as store:
            kv = store.attach(spec, pages)
            for _ in range(rounds):
                kv.delete(keys)
                for name, its_rates in rates.items():
                    started_at = time.perf_counter()
                    assert getattr(kv, name)(keys, range(blocks)).wait() == blocks
                    its_rates.append(plain_bytes / 1e9 / (time.perf_counter() - started_at))
        gains = [
            2 * 2 * 128 * tokens / ucm.KVSpec("figures", 1, 1, 128, "bfloat16", tokens, codec=codec).block_bytes
            for tokens in (16, 64)
        ]
        told = [f"{name} {statistics.median(r):.2f} GB/s ({min(r):.2f} to {max(r):.2f})" for name, r in rates.items()]
        print(
            f"{codec or 'exact':6} tokens that fit {gains[0]:.2f}x, {gains[1]:.2f}x in blocks of 64;", "; ".join(told)
        )


@torch.inference_mode()
def quality(device, passages=16, prefix_tokens=384, scored_tokens=128):
    """The perplexity of what follows a prefix that went through the store, on Python's own language reference."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

    from ucm.connectors.hf.model import cache_argument

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    tokenizer, length = AutoTokenizer.from_pretrained(name), prefix_tokens + scored_tokens + 1
    texts = (tokenizer(text[:8000]).input_ids[:length] for _, text in sorted(topics.items()))
    losses = {codec: [] for codec in CODECS}
    for text in [text for text in texts if len(text) == length][:passages]:
        ids = torch.tensor([text], device=device)
        layers = model(ids[:, :prefix_tokens], logits_to_keep=1).past_key_values.layers
        prefix = torch.stack([torch.cat([layer.keys[0], layer.values[0]], -1) for layer in layers])
        for codec, its_losses in losses.items():
            cache = DynamicCache()
            for number, layer in enumerate(through_the_store(prefix, codec)):
                cache.update(*layer[None].chunk(2, -1), number)
            logits = model(ids[:, prefix_tokens:-1], **{cache_argument(model): cache}).logits[0]
            its_losses.append(torch.nn.functional.cross_entropy(logits, ids[0, prefix_tokens + 1 :]).item())
    for codec, its_losses in losses.items():
        rises = [lossy - exact for lossy, exact in zip(its_losses, losses[None], strict=True)]
        rise, error = math.expm1(statistics.mean(rises)), statistics.stdev(rises) / math.sqrt(len(rises))
        perplexity = math.exp(statistics.mean(its_losses))
        print(f"{codec or 'exact':6} perplexity {perplexity:.3f}, {rise:+.2%} ± {error:.2%} over {len(rises)} passages")


def through_the_store(prefix, codec):
    """Takes and gives [layers, heads, tokens, K + V]."""
    layers, heads, tokens, width = prefix.shape
    spec, loaded = ucm.KVSpec("figures", layers, heads, width // 2, prefix.dtype, codec=codec), prefix.clone()
    keys = spec.keys(range(tokens))
    with ucm.open(host_size=2 * prefix.nbytes) as store:
        kv = store.attach(spec, list(loaded.unflatten(2, (-1, spec.block_tokens)).transpose(1, 2)))
        assert kv.save(keys, range(len(keys))).wait() == kv.load(keys, range(len(keys))).wait() == len(keys)
    return loaded


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", choices=["speed", "quality"])
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    {"speed": speed, "quality": quality}[arguments.figures](arguments.device)
