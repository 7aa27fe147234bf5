"""Published chat templates, as the installed TRL ships them, on the character tokenizer."""

from importlib.resources import files

from tests.tiny import make_tokenizer
from workers.episodes.dialogue import Dialogue

CHATML = ["<|im_end|>"], ["<|im_start|>"]
LLAMA = ["<|eot_id|>", "<|eom_id|>"], ["<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"]
GLM = ["<|user|>", "<|observation|>"], ["<|assistant|>", "<|system|>"]
GEMMA = ["<end_of_turn>"], ["<start_of_turn>"]
TOKENS = {"llama3_1": LLAMA, "llama3_2": LLAMA, "glm4moe": GLM, "glm4_7": GLM, "gemma3": GEMMA}


def tokenizer_of(template):
    """With its stop ids."""
    tokenizer, (stops, others) = make_tokenizer(), TOKENS.get(template, CHATML)
    tokenizer.chat_template = (files("trl") / "chat_templates" / f"{template}.jinja").read_text()
    tokenizer.add_tokens([*stops, *others], special_tokens=True)
    return tokenizer, tokenizer.convert_tokens_to_ids(stops)


def dialogue_of(template, tools=(), has_environment=False):
    tokenizer, stops = tokenizer_of(template)
    return Dialogue(tokenizer, stops, list(tools), has_environment=has_environment), tokenizer


def ids_of(tokenizer, text):
    return tokenizer(text, add_special_tokens=False)["input_ids"]
