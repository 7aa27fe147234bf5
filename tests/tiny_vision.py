"""These tiny random VLMs have their real processors, on the character tokenizer."""

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.tiny import EOS, EXPERTS, HYBRID, HYBRID_EXPERTS, SIZES, make_tokenizer

QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
SMOL_TOKENS = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"]
TEXT = SIZES | {"vocab_size": 104, "max_position_embeddings": 1024}  # room for the tokens of pictures
ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
GATED = HYBRID | {"rope_parameters": ROPE | {"partial_rotary_factor": 0.5}}
ENCODER = {"depth": 2, "hidden_size": 64, "intermediate_size": 96, "num_heads": 2, "out_hidden_size": 64}
ENCODER |= {"patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2}
LEARNED_GRID = {"num_position_embeddings": 16, "deepstack_visual_indexes": []}
VLMS = {
    "qwen3_5": (GATED, ENCODER | LEARNED_GRID),
    "qwen3_5_moe": (GATED | HYBRID_EXPERTS, ENCODER | LEARNED_GRID),
    "qwen3_vl": ({"rope_parameters": ROPE}, ENCODER | LEARNED_GRID | {"deepstack_visual_indexes": [0]}),
    "qwen3_vl_moe": (
        {"rope_parameters": ROPE, "num_experts": 4} | EXPERTS | {"moe_intermediate_size": 96},
        ENCODER | LEARNED_GRID | {"deepstack_visual_indexes": [0]},
    ),
    "qwen2_5_vl": (
        {"num_attention_heads": 2, "rope_parameters": ROPE | {"mrope_interleaved": False}},
        ENCODER | {"window_size": 64, "fullatt_block_indexes": [1], "tokens_per_second": 2},
    ),
    "idefics3": (
        {"model_type": "llama"},
        {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
        | {"patch_size": 16, "image_size": 64},
    ),
}


def template(image, video=""):
    return (
        "{{ bos_token }}{% for turn in messages %}{{ turn.role[0] }}:"
        "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
        f"{{{{ {{'image': '{image}', 'video': '{video}'}}.get(part.type, part.text) }}}}"
        "{% endfor %}{% endif %}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
    )


def make_processor(architecture):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(SMOL_TOKENS if architecture == "idefics3" else QWEN_TOKENS, special_tokens=True)
    if architecture == "idefics3":
        tokenizer.chat_template = template("<image>")
        images = transformers.Idefics3ImageProcessor(
            size={"longest_edge": 128}, max_image_size={"longest_edge": 64}
        )
        return transformers.Idefics3Processor(images, tokenizer, 4, chat_template=tokenizer.chat_template)
    start, end, *pads = QWEN_TOKENS
    tokenizer.chat_template = template(*(start + pad + end for pad in pads))
    cut = {"patch_size": 16, "merge_size": 2, "size": {"shortest_edge": 32 * 32, "longest_edge": 512 * 512}}
    kind, videos = transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor
    if architecture == "qwen2_5_vl":
        kind, videos = transformers.Qwen2_5_VLProcessor, transformers.Qwen2VLVideoProcessor
    images = transformers.Qwen2VLImageProcessor(**cut)
    return kind(images, tokenizer, videos(**cut), chat_template=tokenizer.chat_template)


def qwen_marks(processor):
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    return dict(zip(names, processor.tokenizer.convert_tokens_to_ids(QWEN_TOKENS), strict=True))


def save_vlm(folder, architecture, seed=0):
    processor, (text, vision_encoder) = make_processor(architecture), VLMS[architecture]
    own = {"image_token_id": processor.image_token_id, "scale_factor": 2, "pad_token_id": EOS}
    if architecture != "idefics3":
        own = qwen_marks(processor)
    is_tied = {"tie_word_embeddings": architecture == "qwen3_5"}
    config = AutoConfig.for_model(
        architecture, text_config=TEXT | text | is_tied, vision_config=vision_encoder, **own | is_tied
    )
    model, generator = AutoModelForImageTextToText.from_config(config), torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if "norm" in name or "ln_q" in name:
                parameter += 0.2 * noise  # Some architectures count from 0, and some from 1.
            else:
                parameter.copy_((0.5 if "conv1d" in name else 0.03 if "patch_emb" in name else 0.12) * noise)
                parameter -= 2 * name.endswith("A_log")  # a long memory
    model.save_pretrained(folder)
    if architecture == "qwen3_vl_moe":  # As published, its experts are [experts, inputs, outputs].
        tensors = load_file(file := folder / "model.safetensors")
        save_file({k: v.mT.contiguous() if ".experts." in k else v for k, v in tensors.items()}, file)
    processor.save_pretrained(folder)
    return folder


def picture(seed, height=64, width=64):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))
