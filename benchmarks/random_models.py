"""Random models in published shapes, each with a tokenizer of whole words."""

import gc
import math
import shutil
from itertools import product
from string import ascii_lowercase

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.shapes import VISION_MARKS, config_of
from benchmarks.workloads import DEVICE, EOS, SCRATCH

_MODELS = SCRATCH / "models"
_SPARE_DISK = 24 * 2**30
_IMAGE_TEMPLATE = (
    "{% for turn in messages %}{% if turn.content is string %}{{ turn.content }}{% else %}"
    "{% for part in turn.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}{% if turn.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
)


def prepared_model(shape, workload=None, *, miniature=DEVICE == "cpu"):
    """The model's folder. With a workload, its samples have that one's mean length."""
    name = f"{shape}-{workload.median}-{workload.cap}" if workload else shape
    folder = _MODELS / (f"{name}-miniature" if miniature else name)
    if not (folder / "tokenizer.json").exists():
        config = config_of(shape, miniature=miniature)
        _random_model(config, workload).save_pretrained(folder)
        own = {"qwen2": _qwen2_tokenizer, "qwen3_vl": _processor}
        own.get(config.model_type, word_tokenizer)(config).save_pretrained(folder)
        gc.collect()
        torch.cuda.empty_cache()
    return folder


def free_disk_if_short():
    """All the models together take some 60 GB, and each is soon made again."""
    if _MODELS.exists() and shutil.disk_usage(_MODELS).free < _SPARE_DISK:
        shutil.rmtree(_MODELS)


def word_tokenizer(config):
    """Its words are w1, w2 and so on."""
    special = {EOS: "</s>"} | _marks(config)
    words = {special.get(token, f"w{token}"): token for token in range(config.get_text_config().vocab_size)}
    core = Tokenizer(models.WordLevel(words, unk_token="w1"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(list(special.values()))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", pad_token="</s>")


def _qwen2_tokenizer(config):
    """transformers loads no other kind for Qwen2. Each word extends a shorter one by a letter."""
    space = "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"
    stems = (space + "".join(stem) for size in range(4) for stem in product(ascii_lowercase, repeat=size))
    pieces = ["</s>", space, *ascii_lowercase]
    merges = list(product(stems, ascii_lowercase))[: config.vocab_size - len(pieces)]
    vocabulary = {text: token for token, text in enumerate([*pieces, *map("".join, merges)])}
    return transformers.Qwen2Tokenizer(vocabulary, merges, unk_token=None, eos_token="</s>", pad_token="</s>")


def _marks(config):
    return {getattr(config, key): text for key, text in VISION_MARKS.items() if hasattr(config, key)}


def _processor(config):
    tokenizer = word_tokenizer(config)
    tokenizer.chat_template = _IMAGE_TEMPLATE
    cut = {"patch_size": 16, "merge_size": 2, "size": {"shortest_edge": 32**2, "longest_edge": 512**2}}
    images, videos = transformers.Qwen2VLImageProcessor(**cut), transformers.Qwen3VLVideoProcessor(**cut)
    return transformers.Qwen3VLProcessor(images, tokenizer, videos, chat_template=_IMAGE_TEMPLATE)


@torch.no_grad()
def _random_model(config, workload):
    torch.manual_seed(0)
    kind = transformers.AutoModelForImageTextToText if _marks(config) else transformers.AutoModelForCausalLM
    with torch.device(DEVICE):
        model = kind.from_config(config, dtype=torch.bfloat16)
    if workload:
        _bias_eos(model, workload)
    return model


def _bias_eos(model, workload):
    """Channel 0 carries a constant from the embedding to the head, where it acts as a bias on EOS."""
    decoder, head = model.get_decoder(), model.lm_head.weight
    for name, weight in decoder.layers.named_parameters():
        if "o_proj" in name or "down_proj" in name:
            weight[..., 0, :] = 0
    # Large embeddings keep the stream's norm, and so the bias, steady. A small last norm tames their logits.
    for table in {decoder.embed_tokens.weight, head}:
        table.normal_()
        table[:, 0], table[EOS, 1:] = 8, 0
    if model.config.model_type == "gemma3_text":  # It enlarges its embeddings itself.
        head /= math.sqrt(head.shape[1])
    else:
        decoder.norm.weight.fill_(2**-7)
    words = len(head) - len(VISION_MARKS)
    ids = torch.randint(1, words, (1, workload.prompt_tokens + workload.median), device=DEVICE)
    hidden = decoder(ids).last_hidden_state[0, workload.prompt_tokens :]
    others, constant = (hidden @ head[1:].T).float().logsumexp(1).mean(), hidden[:, 0].float().mean()
    never = -64 / constant.item()
    chance = workload.stop_probability()
    head[EOS, 0] = (others + math.log(chance / (1 - chance))) / constant if chance else never
    head[list(_marks(model.config)), 0] = never  # TRL fails on a sampled placeholder.
