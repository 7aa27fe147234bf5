import pytest
from tokenizers import processors

from paceline.protocol.config.data import DataSpec
from paceline.protocol.errors import BadInput
from paceline.protocol.messages import Row
from paceline.services.data.chat.format import ChatFormat
from paceline.services.data.prompts import PromptEncoder
from tests.services.data_files import encoded
from tests.tiny import BOS, EOS, make_tokenizer

USER = {"role": "user", "content": "hi"}


@pytest.fixture
def tokenizer():
    return make_tokenizer()


def encode(tokenizer, *prompts, limit=100, chat=False, **settings):
    rows = [(f"line {number}", Row(prompt=prompt, chat=chat)) for number, prompt in enumerate(prompts, 1)]
    return encoded(
        PromptEncoder(ChatFormat(tokenizer), DataSpec(train="unused", **settings), limit, None), rows
    )


@pytest.mark.parametrize(
    ("prompt", "chat", "text"),
    [
        ("hi ", False, "<s>hi "),
        ("<s>hi", False, "<s>hi"),
        ("hi", True, "<s>user: hi\nassistant: "),
        ([USER], False, "<s>user: hi\nassistant: "),
        ([USER, {"role": "assistant", "content": "So"}], False, "<s>user: hi\nassistant: So"),
    ],
)
def test_a_prompt_has_exactly_one_bos_though_tokenizer_and_template_both_add_it(
    tokenizer, prompt, chat, text
):
    ids = encode(tokenizer, prompt, chat=chat).prompts[0].ids.tolist()
    assert (tokenizer.decode(ids), ids.count(BOS)) == (text, 1)


@pytest.mark.parametrize(("form", "text"), [("<s> $A </s>", "<s>hi"), ("$A", "hi")])
def test_text_gets_the_tokenizers_opening_and_never_its_eos(tokenizer, form, text):
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=form, special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    assert tokenizer.decode(encode(tokenizer, "hi").prompts[0].ids) == text


def test_truncation_and_padding_saved_with_a_tokenizer_are_not_applied(tokenizer):
    tokenizer.backend_tokenizer.enable_truncation(3)
    tokenizer.backend_tokenizer.enable_padding()
    assert [len(prompt.ids) for prompt in encode(tokenizer, "abcdef", "a").prompts] == [7, 2]


def test_an_overlong_prompt_is_refused_or_dropped_and_never_cut(tokenizer):
    with pytest.raises(BadInput, match="line 2: the prompt has 5 tokens, and at most 4 fit"):
        encode(tokenizer, "abc", "abcd", limit=4)
    kept = encode(tokenizer, "abc", "abcd", limit=4, overlong="drop")
    assert ([prompt.row.prompt for prompt in kept.prompts], kept.dropped, kept.longest) == (["abc"], 1, 4)
    with pytest.raises(BadInput, match="all 2 prompts are longer"):
        encode(tokenizer, "abc", "abcd", limit=3, overlong="drop")


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "the model has none"), ("{{ raise_exception('roles must alternate') }}", "roles must alternate")],
)
def test_a_missing_or_refusing_template_is_bad_input(tokenizer, template, message):
    tokenizer.chat_template = template
    with pytest.raises(BadInput, match=f"line 1: .*{message}"):
        encode(tokenizer, [USER])


def test_the_fingerprint_follows_content_order_and_boundaries(tokenizer):
    sets = [("a", "b"), ("b", "a"), ("a<s>b",), ("a", "c"), ("a", "b")]
    fingerprints = [encode(tokenizer, *prompts).fingerprints.prompts for prompts in sets]
    assert len(set(fingerprints)) == 4
    assert fingerprints[0] == fingerprints[-1]
