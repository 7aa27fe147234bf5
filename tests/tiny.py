"""These tiny random models have a character tokenizer, and weights large enough that a mistake shows."""

import string

import torch
from tokenizers import Tokenizer, decoders, models, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SPECIAL = ["<unk>", "<s>", "</s>"]
BOS, EOS = 1, 2
CHARACTERS = string.digits + string.ascii_letters + string.punctuation + " \n"
VOCABULARY = len(SPECIAL) + len(CHARACTERS) + 2  # 101: odd, so that shards are uneven
TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}{{ turn.role }}: {{ turn.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 512,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1000.0,
    "factor": 16.0,
    "original_max_position_embeddings": 32,
}
EXPERTS = {"moe_intermediate_size": 64, "num_experts_per_tok": 2}
# These run on torchtitan.
VARIANTS = {
    "llama": {"model_type": "llama", "tie_word_embeddings": False},
    "llama-tied": {"model_type": "llama", "tie_word_embeddings": True},
    "llama-scaled": {"model_type": "llama", "rope_parameters": LLAMA3_ROPE},
    "llama-biased": {
        "model_type": "llama",
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 4.0},
    },
    "qwen3": {"model_type": "qwen3", "tie_word_embeddings": False},
    "qwen3-tied": {"model_type": "qwen3", "tie_word_embeddings": True},
    "qwen3-scaled": {"model_type": "qwen3", "tie_word_embeddings": True, "rope_parameters": YARN_ROPE},
    "qwen3-deep": {"model_type": "qwen3", "tie_word_embeddings": True, "num_hidden_layers": 5},
    "mistral": {"model_type": "mistral", "sliding_window": 4},
    "qwen2": {
        "model_type": "qwen2",
        "tie_word_embeddings": True,
        "use_sliding_window": True,
        "sliding_window": 4,
        "max_window_layers": 1,
    },
    "qwen3_moe": {"model_type": "qwen3_moe", "num_experts": 4, "norm_topk_prob": True, **EXPERTS},
    "qwen3_moe-unrouted": {"model_type": "qwen3_moe", "num_experts": 2, **EXPERTS},
    "qwen3_moe-mixed": {"model_type": "qwen3_moe", "num_experts": 4, "mlp_only_layers": [0], **EXPERTS},
}
WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
ROUTED = {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, **EXPERTS}
# These run on their transformers implementations.
PACKED_MODELS = {
    "gemma": {},
    "gemma2": {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 16}
    | WINDOWS,
    "gemma3_text": {"query_pre_attn_scalar": 16} | WINDOWS,
    "phi3": {"sliding_window": 6},
    "cohere": {"logit_scale": 0.6},
    "cohere2": {"logit_scale": 0.6, "num_attention_heads": 2} | WINDOWS,
    "granite": {"logits_scaling": 1.5, "embedding_multiplier": 2.0, "attention_multiplier": 0.2},
    "olmo2": {},
    "smollm3": {"no_rope_layer_interval": 2},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "glm4_moe": {"use_qk_norm": True} | ROUTED,
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2} | WINDOWS,
    "deepseek_v3": {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32, "head_dim": 16}
    | {"qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32}
    | ROUTED,
}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 64}
HYBRID |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
HYBRID_EXPERTS = {"num_experts": 4, "shared_expert_intermediate_size": 64} | EXPERTS
PACKED_MODELS |= {"qwen3_5_text": HYBRID, "qwen3_5_moe_text": HYBRID | HYBRID_EXPERTS}
# Paceline has no code or list for these architectures.
UNLISTED_MODELS = {
    "falcon_h1": {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8}
    | {"lm_head_multiplier": 0.7},
    "gpt2": {},
    "gpt_neox": {},
    "gptj": {"rotary_dim": 8},
    "stablelm": {"head_dim": 16},
    "phi": {},
}


def make_tokenizer():
    """Both it and its chat template add BOS, and pad is EOS."""
    vocabulary = {token: index for index, token in enumerate([*SPECIAL, *CHARACTERS])}
    core = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=TEMPLATE,
    )


def make_model(variant, seed=0, **changes):
    own = VARIANTS.get(variant) or {"model_type": variant} | (PACKED_MODELS | UNLISTED_MODELS)[variant]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SIZES | own | changes))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.copy_(1 + 0.2 * noise if "norm" in name or ".ln_" in name else 0.12 * noise)
            if "linear_attn" in name:  # So that its convolution and its memory both reach far.
                parameter.mul_(4 if "conv1d" in name else 1).sub_(2 * name.endswith("A_log"))
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.copy_(0.1 * torch.randn(buffer.shape, generator=generator))
    return model.eval()


def save_flipping(folder):
    """Its routers score all experts nearly alike, so bfloat16's rounding decides between them."""
    model = make_model("qwen3_moe")
    for layer in model.model.layers:
        router = layer.mlp.gate.weight.data
        router.copy_(router[0] + 0.02 * router)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def save_model(folder, variant="llama-tied", seed=0, **changes):
    make_model(variant, seed, **changes).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder
