"""Published chat templates, as the installed TRL ships them, on a tokenizer of bytes."""

import re
from importlib.resources import files

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from paceline.services.data.chat.format import ChatFormat

FOLDER = files("trl") / "chat_templates"
ALL = sorted(path.name.removesuffix(".jinja") for path in FOLDER.iterdir() if path.name.endswith(".jinja"))
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_SPECIAL = re.compile(
    rf"<\|[\w\"]+\|?>|<\w+\|>|<{_BAR}[^{_BAR}<>]+{_BAR}>|<(?:start|end)_of_\w+>|</assistant>"
    r"|\[/?(?:INST|THINK|TOOL_CALLS|TOOL_RESULTS|ARGS)\]"
)


def source_of(template):
    return (FOLDER / f"{template}.jinja").read_text(encoding="utf-8")


def tokenizer_of(template):
    """As in a base model, only `</s>` is known to stop."""
    source = source_of(template)
    core = Tokenizer(
        models.BPE({byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=source
    )
    # Phi's templates put their headers together from pieces.
    tokenizer.add_tokens(
        sorted({*_SPECIAL.findall(source), "<|user|>", "<|assistant|>"}), special_tokens=True
    )
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


def chat_of(template, **options):
    return ChatFormat(tokenizer_of(template), **options)


def ids_of(tokenizer, text):
    return tokenizer(text, add_special_tokens=False)["input_ids"]
