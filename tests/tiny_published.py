"""These tiny checkpoints are quantized, or lie inside a multimodal model, as published ones do."""

import json
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText, FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.quantizers.base import SequentialLlama4TextExperts

from paceline.workers.hf.modeling import auto_model
from tests.tiny import SIZES, VOCABULARY, WINDOWS, YARN_ROPE, make_tokenizer, save_model

ENCODER = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
PATCHES = ENCODER | {"image_size": 32, "patch_size": 16}
WIDENED = "widened"  # a folder within a checkpoint that transformers cannot load as an unquantized model
IMAGE_TOKEN = VOCABULARY  # No test samples it.
GEMMA4 = WINDOWS | {"global_head_dim": 64, "vocab_size_per_layer_input": VOCABULARY, "pad_token_id": 0}
GEMMA4_TOKENS = {f"{kind}_token_id": IMAGE_TOKEN for kind in ("image", "video", "audio")}
# Each has its model_type, its text config, its vision config and its other keys.
MULTIMODAL = {
    "gemma3": (
        "gemma3",
        WINDOWS | {"query_pre_attn_scalar": 16},
        PATCHES,
        {"mm_tokens_per_image": 4, "image_token_index": IMAGE_TOKEN},
    ),
    "mistral3": (
        "mistral3",
        {"model_type": "ministral3", "tie_word_embeddings": False}
        | {
            "rope_parameters": YARN_ROPE
            | {
                "original_max_position_embeddings": 8,
                "factor": 64.0,
                "llama_4_scaling_beta": 0.5,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
            }
        },
        PATCHES | {"model_type": "pixtral"},
        {"image_token_index": IMAGE_TOKEN, "tie_word_embeddings": False},
    ),
    "gemma4": (
        "gemma4",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": 2 * WINDOWS["layer_types"], "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 16, "final_logit_softcapping": 3.0},
        ENCODER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 8},
        GEMMA4_TOKENS,
    ),
    "gemma4-experts": (
        "gemma4",
        GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 96}
        | {"use_bidirectional_attention": "vision"},
        ENCODER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 8},
        GEMMA4_TOKENS,
    ),
    "llama4": (
        "llama4",
        {"intermediate_size_mlp": 96, "num_local_experts": 4, "no_rope_layer_interval": 2}
        | {"attention_chunk_size": 128, "floor_scale": 4},
        PATCHES | {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32},
        {"image_token_index": IMAGE_TOKEN},
    ),
}
# Each has its architecture, and the rows and columns that share a scale.
QUANTIZED = {
    "fp8-blocks": ("qwen3", (16, 32)),
    "fp8-tensors": ("llama", None),
    "fp8-experts": ("deepseek_v3", (16, 16)),
    "fp8-multimodal": ("mistral3", None),
    "fp8-linear-experts": ("llama4", None),
    "mxfp4": ("gpt_oss", None),
}


def save_published(folder, form):
    if form in MULTIMODAL:
        return save_multimodal(folder, form)
    architecture, block = QUANTIZED[form]
    if architecture in MULTIMODAL:
        save_multimodal(folder, architecture)
    else:
        save_model(folder, architecture, intermediate_size=128)  # vLLM's GPT-OSS takes no narrower experts.
    if form == "fp8-linear-experts":
        return save_linear_experts(folder)
    tensors = load_file(folder / "model.safetensors")
    if form == "mxfp4":
        return save_quantized(folder, in_mxfp4(tensors), Mxfp4Config().to_dict())
    scheme = FineGrainedFP8Config(weight_block_size=block)
    return save_quantized(folder, in_fp8(tensors, scheme), scheme.to_dict())


def load_widened(folder):
    """transformers widens it."""
    if (folder / WIDENED).exists():
        folder /= WIDENED
    config, options = AutoConfig.from_pretrained(folder), {}
    if scheme := getattr(config, "quantization_config", None):
        kind = Mxfp4Config if scheme["quant_method"] == "mxfp4" else FineGrainedFP8Config
        options["quantization_config"] = kind(dequantize=True)
    model = auto_model(config).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", **options
    )
    return model.float()


def save_multimodal(folder, form):
    architecture, text, vision, own = MULTIMODAL[form]
    config = AutoConfig.for_model(architecture, text_config=SIZES | text, vision_config=vision, **own)
    model, generator = AutoModelForImageTextToText.from_config(config), torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        is_gain = "norm" in name or "scal" in name
        tensor.copy_(1 + 0.2 * noise if is_gain else 0.12 * noise)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": 32}))
    return folder


def save_linear_experts(folder):
    """compressed-tensors quantizes Llama 4's experts as transformers' linear layers, and widens them."""
    from compressed_tensors.compressors import FloatQuantizationCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme, tensors = (
        preset_name_to_scheme("FP8_DYNAMIC", ["Linear"]),
        load_file(folder / "model.safetensors"),
    )
    model = load_widened(folder).requires_grad_(False)
    for path, stacks in model.named_modules():
        if not path.endswith(".experts"):
            continue
        del tensors[f"{path}.gate_up_proj"], tensors[f"{path}.down_proj"]
        experts = SequentialLlama4TextExperts(model.config.text_config)
        for expert, gate_up, down in zip(experts, stacks.gate_up_proj, stacks.down_proj, strict=True):
            expert.gate_proj.weight.data, expert.up_proj.weight.data = gate_up.T.chunk(2)
            expert.down_proj.weight.data = down.T
        for name, weight in experts.state_dict().items():
            scales, _ = calculate_qparams(*weight.aminmax(dim=1, keepdim=True), scheme.weights)
            stored = FloatQuantizationCompressor.compress({"weight": weight, "weight_scale": scales}, scheme)
            tensors[f"{path}.{name}"], tensors[f"{path}.{name}_scale"] = stored["weight"].contiguous(), scales
            weight.copy_(
                FloatQuantizationCompressor.decompress(stored, scheme)["weight"]
            )  # a view of a stack
        tokens = torch.randn(len(experts), model.config.text_config.hidden_size)
        torch.testing.assert_close(experts(tokens).flatten(0, 1), stacks(tokens))
    model.save_pretrained(folder / WIDENED)
    settings = QuantizationConfig(config_groups={"0": scheme}, format="float-quantized")
    return save_quantized(folder, tensors, settings.model_dump(mode="json"))


def in_fp8(tensors, scheme):
    quantize = Fp8Quantize(SimpleNamespace(quantization_config=scheme)).convert
    matrices = {
        name: x for name, x in tensors.items() if name.endswith("_proj.weight") and "vision" not in name
    }
    return tensors | quantize(matrices)


def in_mxfp4(tensors):
    """transformers' quantizer needs kernels from the Hub, so this is vLLM's, in GPT-OSS's layout."""
    from compressed_tensors.compressors import MXFP4PackedCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme, packed = preset_name_to_scheme("MXFP4A16", []), dict(tensors)
    for name in tensors:
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            groups = packed.pop(name).mT.unflatten(2, (-1, 32))  # [experts, outputs, groups, 32]
            rows = groups.reshape(-1, 32)
            scales, _ = calculate_qparams(*rows.aminmax(dim=1, keepdim=True), scheme.weights)
            stored = MXFP4PackedCompressor.compress({"weight": rows, "weight_scale": scales}, scheme)
            blocks = packed[f"{name}_blocks"] = stored["weight_packed"].view(*groups.shape[:3], 16)
            scales = packed[f"{name}_scales"] = stored["weight_scale"].view(groups.shape[:3])
            error = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32) - tensors[name]
            assert error.norm() < 0.15 * tensors[name].norm(), "the two libraries pack alike"
    return packed


def save_quantized(folder, tensors, scheme):
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
    return folder
