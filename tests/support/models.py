"""Small random models of real architectures, and what transformers alone makes of them."""

import torch
import transformers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_COMMON = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,  # large enough that every token of the context matters
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 0,
}
_MLA = {
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 12,
}
ARCHITECTURES = {
    "llama": {},
    "qwen3": {"head_dim": 32},
    "mistral": {"sliding_window": 24},
    "gemma2": {"sliding_window": 24, "head_dim": 16},
    "gpt2": {"num_key_value_heads": 4},
    "gpt_bigcode": {"num_key_value_heads": 1},
    "deepseek_v3": _MLA | {"num_key_value_heads": 4, "first_k_dense_replace": 3},
}


def tiny_model(architecture="llama", seed=0, **changes):
    torch.manual_seed(seed)
    settings = _COMMON | ARCHITECTURES.get(architecture, {}) | changes
    config = transformers.AutoConfig.for_model(architecture, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def tokens(count, seed=0):
    return torch.randint(1, 300, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def plain_greedy(model, prompt, count):
    inputs = torch.tensor([prompt], device=model.device)
    output = model.generate(inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=count, do_sample=False)
    return output[0, len(prompt) :].tolist()
