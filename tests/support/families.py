"""A tiny random model of any causal family in transformers, made by shrinking the family's default configuration."""

import copy

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.support.models import plain_greedy, tokens
from ucm.compression import Compress

FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)

_LAYERS = 4
_MOST_PARAMETERS = 30_000_000
# Each value, and the fields that take it where a configuration has them.
_SMALL = [
    (300, "vocab_size vocab_size_per_layer_input"),
    (64, "hidden_size d_model n_embd embed_dim emb_dim embedding_size word_embed_proj_dim lru_width"),
    (96, "intermediate_size ffn_dim n_inner d_inner dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dim_ff"),
    (96, "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size"),
    (32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size"),
    (32, "moe_shared_expert_intermediate_size shared_experts_intermediate_size"),
    (_LAYERS, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers"),
    (4, "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads"),
    (2, "num_key_value_heads"),
    (16, "head_dim global_head_dim kv_channels dim_head kv_lora_rank q_lora_rank v_head_dim"),
    (8, "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input laurel_rank"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    (2, "num_experts_per_tok moe_topk moe_k top_k_experts"),
    (1, "n_group topk_group first_k_dense_replace n_groups mamba_n_groups"),
    (24, "sliding_window attention_chunk_size window_size attention_window_size"),
    (16, "linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim mamba_chunk_size"),
    (2, "linear_num_key_heads"),
    (4, "linear_num_value_heads"),
    (8, "mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size state_size"),
    (0.3, "initializer_range init_std"),  # large enough that every token of the context matters
    (0, "pad_token_id"),
    (True, "is_decoder"),
    (False, "tie_word_embeddings"),  # or a random model repeats its last token
]
_SIZES = {name: value for value, names in _SMALL for name in names.split()}

_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 16}
_QWEN4_EXP = _INDEXER | {"indexer_compress_ratio": 4}
_GEMMA_SHARING = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA_ASSISTANT = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "num_kv_shared_layers": _LAYERS}
_GEMMA3N = _GEMMA_SHARING | {"activation_sparsity_pattern": [0.0] * _LAYERS}
_DOTS3 = {"per_layer_config": {}, "index_n_heads": 2, "index_head_dim": 16}
_DOTS3_VISION = {"adapter_in_dim": 64, "adapter_out_dim": 64}
_INKLING = {"unpadded_vocab_size": 300, "sliding_window_size": 24}
_LFM2 = {"layer_types": ["conv", "full_attention"] * 2, "num_dense_layers": 1}
_COMPASS_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
# Where the sizes above do not fit together, or the default lacks what the family's checkpoints have.
_OWN = {
    "bailing_hybrid": {"n_group": 1, "layer_group_size": 2, "num_experts_per_tok": 2},
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": 300},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _COMPASS_ROPE}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 2}},
    "dory": {"n_input_layers": 1, "n_output_layers": 1, "n_recurrent_layers": 2},
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {"text_config": _DOTS3, "vision_config": _DOTS3_VISION, "audio_config": {"adapter_input_size": 64}},
    "dots3_note_text": _DOTS3,
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n": {"text_config": _GEMMA3N},
    "gemma3n_text": _GEMMA3N,
    "gemma4": {"text_config": _GEMMA_SHARING},
    "gemma4_assistant": {"text_config": _GEMMA_ASSISTANT},
    "gemma4_text": _GEMMA_SHARING,
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hrm_text": {"initializer_range": 0.1},  # at 0.3, its 32 passes blow rounding up to 1% in transformers alone
    "inkling2_loop_text": _INKLING,
    "inkling2_text": _INKLING,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"linear_head_dim": 16, "linear_num_heads": 4, "num_experts_per_tok": 2},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2": _LFM2,
    "lfm2_moe": _LFM2,
    "mamba2": {"num_heads": 8},
    "qwen4_exp": {"text_config": _QWEN4_EXP},
    "qwen4_exp_text": _QWEN4_EXP,
    "reformer": {"axial_pos_embds_dim": (32, 32), "attn_layers": ("local", "local")},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_family(family, **changes):
    # A decoder that is one part of a larger model goes by that model's name.
    kind = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family]).config_class
    kind = kind if family.startswith("musicgen") else transformers.CONFIG_MAPPING[family]
    config = kind(**_small_fields(kind(), _OWN.get(family, {}) | changes))
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[family]]
    if model_class.config_class is type(config.get_text_config()):
        config = config.get_text_config()
    with torch.device("meta"):
        parameters = model_class(copy.deepcopy(config)).num_parameters()
    if parameters > _MOST_PARAMETERS:
        raise MemoryError(f"it still has {parameters:,} parameters")
    torch.manual_seed(0)
    model = model_class(config).float().eval()
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)  # with no end token
    return model


def check_hits(runner, model):
    """On a miss, a hit, the next turn, a batch and beams, the tokens are those of transformers alone."""
    prompt, reused = tokens(60), []
    answer = plain_greedy(model, prompt, 6)
    following = prompt + answer + tokens(9, seed=1)
    later_answer = plain_greedy(model, following, 6)
    for asked, expected in ((prompt, answer), (prompt, answer), (following, later_answer)):
        result = runner.generate(asked, 6)
        assert result.tokens == expected, f"other tokens behind {result.reused_tokens} reused ones"
        reused.append(result.reused_tokens)
    assert reused == [0, 48, 64], f"it reused {reused} tokens"
    batch = runner.generate_batch([prompt, following], 6)
    assert [result.tokens for result in batch] == [answer, later_answer], "other tokens in a batch"
    ids = torch.tensor([prompt])
    best = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=4, num_beams=2)[0, 60:].tolist()
    result = runner.generate(prompt, 4, num_beams=2)
    assert (result.tokens, result.reused_tokens) == (best, 48), "other tokens from beams"


def check_compression(runner, model):
    """Under a cap that is never reached, UCM runs the attention itself and drops nothing."""
    capped, prompt = runner.with_options(compress=Compress("keydiff", max_tokens=512)), tokens(60)
    answer = capped.generate([prompt[:50], prompt[50:]], 16).tokens
    assert answer == plain_greedy(model, prompt, 16), "other tokens from compression that drops nothing"


def _small_fields(default, own):
    fields, given = dict(own), default.to_dict()
    for name, value in given.items():
        if isinstance(part := vars(default).get(name), transformers.PreTrainedConfig):
            fields[name] = {"model_type": part.model_type} | _small_fields(part, own.get(name, {}))
        elif isinstance(value, list) and len(value) == getattr(default, "num_hidden_layers", None):
            kinds = [each for number, each in enumerate(value) if each not in value[:number]]
            fields.setdefault(name, ([_SIZES[name]] if name in _SIZES else kinds) * _LAYERS)
            fields[name] = fields[name][:_LAYERS]
        elif name in _SIZES:
            fields.setdefault(name, _SIZES[name])
    if "kv_lora_rank" in given:  # latent attention
        fields |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in given else {})
    return fields
