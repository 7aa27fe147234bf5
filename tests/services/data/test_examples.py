"""Rows of offline algorithms, from the file to the tokens that are trained."""

import json

import pytest
from transformers import AutoTokenizer

from paceline.protocol.config.algorithms import KtoSpec, RewardModelSpec, SftSpec
from paceline.protocol.config.data import DataSpec
from paceline.protocol.errors import BadInput
from paceline.services.data.chat.format import ChatFormat
from paceline.services.data.offline_batches import offline_batch
from paceline.services.data.tokenized_examples import OfflineEncoder
from tests.services.data_files import encoded, examples_of
from tests.tiny import make_tokenizer

FORGETFUL = (
    "{% for turn in messages %}{{ turn.role[0] }}:"
    "{{ turn.content if loop.last else turn.content.split('|')[-1] }};{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def turns(*contents, first="user"):
    roles = ("user", "assistant") if first == "user" else ("assistant", "user")
    return [{"role": roles[place % 2], "content": text} for place, text in enumerate(contents)]


@pytest.fixture
def encode(tmp_path):
    def encode(kind, *rows, tokenizer=None, limit=500, **settings):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        spec = DataSpec(train=str(tmp_path / "rows.jsonl"), **settings)
        examples = examples_of(tmp_path / "rows.jsonl", kind, chat=spec.chat)
        return encoded(OfflineEncoder(kind, ChatFormat(tokenizer or make_tokenizer()), spec, limit), examples)

    return encode


def shown(rows, tokenizer=None):
    """Each sequence as its prompt and completions, with untrained tokens as dots."""
    decode, tokenized_examples = (tokenizer or make_tokenizer()).decode, []
    for prompt, completions, trained, _ in rows.prompts[0].tokenized_examples:
        texts = [decode(ids) for ids in completions]
        if trained is not None:
            texts = ["".join(decode(i) if t else "." for i, t in zip(completions[0], trained, strict=True))]
        tokenized_examples.append((decode(prompt), *texts))
    return tokenized_examples


ASKED = "<s>user: q\nassistant: "


@pytest.mark.parametrize(
    ("row", "chat", "expected"),
    [
        ({"prompt": "q=", "completion": "a"}, False, ("<s>q=", "a</s>")),
        ({"Question ": "q=", "answer": 1.10}, False, ("<s>q=", "1.1</s>")),
        ({"prompt": "<s>q=", "completion": "a</s>"}, False, ("<s>q=", "a</s>")),
        ({"text": "ab"}, False, ("<s>", "ab</s>")),
        ({"prompt": "q", "completion": "a"}, True, (ASKED, "a\n</s>")),
        ({"prompt": turns("q"), "completion": turns("a", first="assistant")}, False, (ASKED, "a\n</s>")),
        ({"prompt": turns("q"), "completion": "a"}, False, (ASKED, "a\n</s>")),
        ({"prompt": "q", "messages": turns("q", "a", "unanswered")}, False, (ASKED, "a\n</s>")),
        (
            {"prompt": turns("q", "a", "r"), "completion": "b"},
            False,
            (ASKED + "a\nuser: r\nassistant: ", "b\n</s>"),
        ),
    ],
)
def test_only_completions_and_assistant_turns_are_trained(encode, row, chat, expected):
    assert shown(encode("completion", row, chat=chat)) == [expected]


def test_where_a_template_rewrites_earlier_turns_each_is_trained_as_it_would_be_sampled(encode):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = FORGETFUL
    rows = encode("completion", {"messages": turns("q", "hm|a", "r", "so|b")}, tokenizer=tokenizer)
    assert shown(rows) == [("u:q;a:", "hm|a;</s>"), ("u:q;a:a;u:r;a:", "so|b;</s>")]
    assert offline_batch(rows.prompts, SftSpec(), 99).group_sizes.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "q=", "chosen": "ab", "rejected": "ac"}, ("<s>q=", "ab</s>", "ac</s>")),
        ({"chosen": "q=ab", "rejected": "q=ac"}, ("<s>q=a", "b</s>", "c</s>")),
        ({"chosen": turns("q", "a"), "rejected": turns("q", "b")}, (ASKED, "a\n</s>", "b\n</s>")),
        (
            {"prompt": "q", "chosen": turns("q", "a"), "rejected": turns("q", "b")},
            (ASKED, "a\n</s>", "b\n</s>"),
        ),
        (
            {"prompt": turns("q"), "chosen": turns("q", "a"), "rejected": turns("q", "b")},
            (ASKED, "a\n</s>", "b\n</s>"),
        ),
        (
            {
                "prompt": "q",
                "chosen": turns("a", first="assistant"),
                "rejected": turns("b", first="assistant"),
            },
            (ASKED, "a\n</s>", "b\n</s>"),
        ),
    ],
)
def test_every_form_of_a_pair_has_its_prompt_once(encode, row, expected):
    assert shown(encode("pair", row)) == [expected]


def test_a_token_that_spans_the_border_is_trained_as_the_model_would_meet_it(encode):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    rows = encode("completion", {"prompt": "The sky is ", "completion": "blue"}, tokenizer=tokenizer)
    assert shown(rows, tokenizer) == [("The sky is", " blue<|im_end|>")]


def test_a_pair_past_the_limit_is_refused_or_dropped_whole_and_never_cut(encode):
    long, short = ({"prompt": "ab", "chosen": "c" * size, "rejected": "d"} for size in (11, 4))
    with pytest.raises(BadInput, match="line 2: the row has 15 tokens, and at most 8 fit"):
        encode("pair", short, long, limit=8)
    rows = encode("pair", short, long, limit=8, overlong="drop")
    assert (rows.dropped, shown(rows)) == (1, [("<s>ab", "cccc</s>", "d</s>")])
    with pytest.raises(BadInput, match="the prompt has 3 tokens, and at most 2 fit"):
        encode("pair", short, max_prompt_tokens=2)


def test_kto_rows_carry_their_label_and_the_completion_before_theirs(encode):
    rows = [
        {"prompt": "q", "completion": text, "label": label} for text, label in (("a", 1), ("bbbb", "False"))
    ]
    batch = offline_batch(encode("labelled", *rows).prompts, KtoSpec(), longest=5)
    assert make_tokenizer().batch_decode(batch.completion_ids()) == ["a</s>", "bbb", "bbbb</s>", "a</s>"]
    assert batch.tokens.is_desirable.tolist() == [True] * 5 + [False] * 7


def test_a_reward_model_is_trained_on_one_value_after_each_whole_answer(encode):
    rows = encode("pair", {"prompt": "q", "chosen": "ab", "rejected": "c"}).prompts
    assert offline_batch(rows, RewardModelSpec(), 99).tokens.loss_mask.tolist() == [0, 0, 0, 1, 0, 0, 1]


@pytest.mark.parametrize(
    ("kind", "row", "message"),
    [
        ("completion", {"prompt": "q", "output": "a"}, r"reads 'messages', 'text', .*has: prompt, output"),
        ("completion", {"prompt": "q", "text": "a"}, "reads 'messages'"),
        ("completion", {"prompt": "q", "completion": " "}, "'completion' is empty"),
        ("completion", {"messages": turns("q")}, "no turn comes before|no turn of the 'assistant'"),
        ("completion", {"messages": [{"speaker": "me", "text": "q"}]}, "'messages' is text, or a list of"),
        ("pair", {"prompt": "q", "chosen": "a"}, "reads 'chosen' and 'rejected'"),
        ("pair", {"prompt": "q", "chosen": "a", "rejected": turns("q", "b")}, "both be text"),
        ("pair", {"chosen": turns("q", "a"), "rejected": turns("r", "b")}, "differ in their first"),
        ("labelled", {"prompt": "q", "completion": "a"}, "reads 'prompt', 'completion' and 'label'"),
        ("labelled", {"prompt": "q", "completion": "a", "label": -1}, "'label' is true or false"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(encode, kind, row, message):
    with pytest.raises(BadInput, match=rf"rows\.jsonl, line 1: .*({message})"):
        encode(kind, row)


def test_a_resume_would_notice_other_completions_and_other_labels(encode):
    first, other_text, other_label = (
        encode("labelled", {"prompt": "q", "completion": text, "label": label})
        for text, label in (("a", True), ("b", True), ("a", False))
    )
    assert first.fingerprints.prompts != other_text.fingerprints.prompts
    assert first.fingerprints.answers != other_label.fingerprints.answers


def test_a_template_that_moves_the_system_prompt_still_trains_only_replies(encode):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = (
        "{{ bos_token }}{% for turn in messages[1:] %}{% if turn.role == 'user' %}["
        "{% if loop.last %}{{ messages[0].content }} {% endif %}{{ turn.content }}]"
        "{% else %}{{ turn.content }};{% endif %}{% endfor %}"
    )
    system = [{"role": "system", "content": "S"}]
    chat = encode("completion", {"messages": system + turns("q", "a", "r", "b")}, tokenizer=tokenizer)
    assert shown(chat) == [("<s>[S q]", "a;</s>"), ("<s>[q]a;[S r]", "b;</s>")]
    pair = {"prompt": system + turns("q"), "chosen": "a", "rejected": "b"}
    assert shown(encode("pair", pair, tokenizer=tokenizer)) == [("<s>[S q]", "a;</s>", "b;</s>")]


def test_a_completion_that_repeats_its_prompts_turns_does_not_train_them(encode):
    row = {"prompt": turns("q", "old", "r"), "completion": turns("q", "old", "r", "new"), "label": False}
    assert [shown(encode(kind, row))[0][1] for kind in ("completion", "labelled")] == ["new\n</s>"] * 2


def test_a_system_column_opens_the_conversation(encode):
    row = {"system": "S", "question": "q", "chosen": "a", "rejected": "b"}
    assert shown(encode("pair", row, chat=True)) == [
        ("<s>system: S\nuser: q\nassistant: ", "a\n</s>", "b\n</s>")
    ]
