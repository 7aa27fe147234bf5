"""What a job trains and what its rewards read, under published chat templates."""

import functools
import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.job_file import resolve_paths
from paceline.protocol.config.rollout import RolloutSpec
from paceline.protocol.errors import BadInput
from paceline.protocol.messages import Row
from paceline.services.plan.plan import make_plan
from paceline.services.plan.stop_tokens import check_stop_tokens
from tests.services.data.chat.templates import chat_of, ids_of, source_of, tokenizer_of
from tests.services.data_files import TOOLS, assistant, user, write
from tests.tiny import make_model

COLOUR = [user("Name a colour."), assistant("Teal.")]
REASONED = "<think>\nSix sevens make 42.\n</think>\n\n42"
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
CALLED = [
    user("Add."),
    assistant("") | {"tool_calls": [CALL]},
    {"role": "tool", "content": "2"},
    assistant("2."),
]
ONLINE = {"algorithm": "grpo", "reward": "exact", "rollout": {"max_new_tokens": 8}}


@pytest.fixture(scope="module")
def model_with(tmp_path_factory):
    @functools.cache
    def model_with(template):
        folder, tokenizer = tmp_path_factory.mktemp("model"), tokenizer_of(template or "smollm2")
        tokenizer.chat_template = template and tokenizer.chat_template
        sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096}
        make_model("llama", eos_token_id=tokenizer.eos_token_id, **sizes).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return folder

    return model_with


@pytest.fixture
def plan(tmp_path, model_with):
    def plan(template, *rows, data=None, **settings):
        data = {"train": write(tmp_path / "rows.jsonl", list(rows))} | (data or {})
        job = {"model": str(model_with(template)), "data": data, "algorithm": "sft", "prompts_per_step": 1}
        return make_plan(resolve_paths(JobSpec.model_validate(job | settings), tmp_path))

    return plan


def trained(plan):
    tokenized_examples = plan.train.prompts[0].tokenized_examples
    parts = (
        ids if p.trained is None else ids[p.trained] for p in tokenized_examples for ids in p.completions
    )
    return [plan.chat.tokenizer.decode(ids) for ids in parts]


def prompts(plan):
    return [plan.chat.tokenizer.decode(prompt.ids) for prompt in plan.train.prompts]


@pytest.mark.parametrize(
    ("template", "stops"),
    [
        ("qwen2_5_base", ["<|im_end|>"]),
        ("glm4moe", ["<|observation|>", "<|user|>"]),
        ("gptoss", ["<|call|>", "<|return|>"]),
        ("gemma4", ["<turn|>", "<|tool_response>"]),
        ("phi3", ["<|end|>"]),
        ("cohere2", ["<|END_OF_TURN_TOKEN|>"]),
        ("llama3_1_v2", ["<|eot_id|>"]),
        ("inkling", ["<|content_model_end_sampling|>"]),
        ("mistral_large_4", []),
    ],
)
def test_the_tokens_that_end_a_turn_stop_a_sample_and_an_export(template, stops):
    chat = chat_of(template)
    assert sorted(chat.tokenizer.convert_ids_to_tokens(chat.stop_ids)) == sorted(["</s>", *stops])
    exported = chat.generation_config(json.dumps({"eos_token_id": 7, "top_k": 20}).encode())
    assert exported == {"eos_token_id": [7, *chat.stop_ids], "top_k": 20}


def test_where_the_next_header_ends_a_turn_it_is_trained(plan):
    (text,) = trained(plan("glm4moe", {"messages": [*COLOUR, user("Another."), assistant("Ochre.")]}))
    assert text == "\n<think></think>\nTeal.<|user|>\n<think></think>\nOchre.<|user|>"
    (text,) = trained(plan("glm4moe", {"messages": CALLED, "tools": TOOLS}))
    assert text.endswith("</tool_call><|observation|>\n<think></think>\n2.<|user|>")
    pair = {
        "prompt": [user("q")],
        "chosen": [assistant("a"), user("r"), assistant("b")],
        "rejected": [assistant("c")],
    }
    assert [side[-9:] for side in trained(plan("glm4moe", pair, algorithm="dpo"))] == [
        "b<|user|>",
        "c<|user|>",
    ]


@pytest.mark.parametrize(
    ("template", "text"),
    [("deepseek_r1_distill", "\n</think>\n\nTeal."), ("glm4_7", "</think>Teal."), ("gemma4_v10", "Teal.")],
)
def test_a_plain_reply_closes_the_reasoning_that_its_prompt_opens(plan, template, text):
    assert trained(plan(template, {"messages": COLOUR}))[0].startswith(text)


def test_openais_older_form_of_a_call_is_trained(plan):
    reply = {"role": "assistant", "content": None, "function_call": {"name": "add", "arguments": '{"a": 1}'}}
    assert (
        '{"name": "add", "arguments": {"a": 1}}'
        in trained(plan("qwen2_5", {"messages": [user("q"), reply]}))[0]
    )


def test_a_column_of_reasoning_is_trained_or_refused(plan):
    thought = {"reasoning_content": "Six sevens make 42."}
    text = {"prompt": "6 x 7?", "completion": "42"} | thought
    for row in (
        text | {"prompt": [user("6 x 7?")]},
        {"messages": [user("6 x 7?"), assistant("42")]} | thought,
        {"messages": [user("6 x 7?"), assistant(REASONED)]} | thought,
    ):
        assert trained(plan("qwen3", row)) == [f"{REASONED}<|im_end|>\n"]
    assert trained(plan("qwen3", text, data={"columns": {"reasoning_content": None}})) == ["42</s>"]
    with pytest.raises(BadInput, match="needs a conversation"):
        plan("qwen3", text)
    with pytest.raises(BadInput, match="belongs to neither side"):
        plan("qwen3", {"prompt": [user("?")], "chosen": "42", "rejected": "41"} | thought, algorithm="dpo")


def test_reasoning_is_trained_though_the_template_strips_it_or_reads_another_key(plan):
    end = chat_of("deepseek_r1_distill").template.probe(COLOUR).rpartition("Teal.")[2]
    sft = plan("deepseek_r1_distill", {"messages": [user("6 x 7?"), assistant(REASONED)]})
    assert prompts(sft)[0].endswith("<think>\n")
    assert trained(sft) == [f"Six sevens make 42.\n</think>\n\n42{end}"]
    pair = {"prompt": [user("6 x 7?")], "chosen": REASONED, "rejected": REASONED.replace("Six", "Five")}
    sides = trained(plan("deepseek_r1_distill", pair, algorithm="dpo"))
    assert sides == [f"{word} sevens make 42.\n</think>\n\n42{end}" for word in ("Six", "Five")]
    with pytest.raises(BadInput, match="drops the reasoning"):  # Its export would be given stripped text.
        plan("deepseek_r1_distill", pair, algorithm="reward_model")

    harmony = "<|channel|>analysis<|message|>Six sevens make 42.<|end|>"
    for reply in (
        assistant("42") | {"reasoning_content": "Six sevens make 42."},
        assistant(REASONED),
        assistant([{"type": "reasoning", "value": "Six sevens make 42."}, {"type": "text", "value": "42"}]),
        assistant(
            [
                {"type": "thinking", "thinking": [{"type": "text", "text": "Six sevens make 42."}]},
                {"type": "text", "text": "42"},
            ]
        ),
    ):
        (text,) = trained(plan("gptoss", {"messages": [user("6 x 7?"), reply]}))
        assert text == f"{harmony}<|start|>assistant<|channel|>final<|message|>42<|return|>"


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        ("smollm2", {"messages": CALLED, "tools": TOOLS}, "turn 2: .* drops the tool calls"),
        ("smollm2", {"messages": [user("q"), assistant("a") | {"thinking": "Hm."}]}, "drops the reasoning"),
        ("gptoss", {"messages": [user("q"), assistant("") | {"tool_calls": [CALL] * 2}]}, "the tool calls"),
        ("llama3_1", {"messages": [user("q"), assistant("So.") | {"tool_calls": [CALL]}]}, "the content"),
        ("phi3", {"messages": [*COLOUR, {"role": "tool", "content": "x"}, assistant("y")]}, "role 'tool'"),
        ("smollm2", {"messages": [user("q"), assistant("It is 42") | {"reasoning": "42"}]}, "the reasoning"),
        ("qwen3", {"messages": [user("q"), assistant("") | {"function_calls": "f(x=1)"}]}, "the tool calls"),
        (
            "gptoss",
            {"messages": [*(user(f"As {r}.") | {"role": r} for r in ("system", "developer")), *COLOUR]},
            "leaves out",
        ),
        (
            "qwen3",
            {"messages": [user("q"), assistant("a") | {"reasoning": ["Hm."]}]},
            "reasoning is not text",
        ),
        ("qwen3_5_nothink", {"messages": [user("q"), assistant(REASONED)]}, "enable_thinking: true"),
        ("smollm2", {"messages": COLOUR, "chat_template_kwargs": {"effort": 1}}, "does not read 'effort'"),
        ("smollm2", {"messages": COLOUR, "chat_template_kwargs": {"messages": 1}}, "sets 'messages' itself"),
        ("smollm2", {"messages": [user("q"), assistant("a") | {"weight": 0}]}, "each has weight 0"),
        ("smollm2", {"messages": [user("q"), assistant("a") | {"weight": 0.5}]}, "'weight' is 0 or 1"),
    ],
)
def test_a_row_that_would_not_be_trained_as_written_is_refused(plan, template, row, message):
    with pytest.raises(BadInput, match=rf"rows\.jsonl, line 1.*{message}"):
        plan(template, row)


def test_a_rows_variables_reach_the_template_and_win_over_the_jobs(plan):
    own = {"reasoning_effort": "low", "model_identity": "You are Otto."}
    rows = [{"messages": COLOUR, "chat_template_kwargs": own}, {"messages": COLOUR}]
    for settings in ({}, ONLINE):
        first, second = prompts(
            plan("gptoss", *rows, data={"chat_options": {"reasoning_effort": "high"}}, **settings)
        )
        assert "Reasoning: low" in first and "You are Otto." in first
        assert "Reasoning: high" in second and "Otto" not in second
    switches = ({"enable_thinking": 0}, {"chat_template_kwargs": {"enable_thinking": "false"}})
    for prompt in prompts(plan("qwen3", *({"messages": COLOUR} | each for each in switches), **ONLINE)):
        assert prompt.endswith("<think>\n\n</think>\n\n")


@pytest.mark.parametrize("mark", [{"weight": 0}, {"train": False}, {"loss": False}, {"loss_weight": 0.0}])
def test_a_turn_of_weight_0_is_only_context(plan, mark):
    turns = [user("Capital of Peru?"), assistant("Cusco.") | mark, user("Check again."), assistant("Lima.")]
    speakers = [{"from": turn["role"], "value": turn["content"]} for turn in turns]
    for row in ({"messages": turns}, {"conversations": [speakers[0], speakers[1] | mark, *speakers[2:]]}):
        sft = plan("smollm2", row)
        assert trained(sft) == ["Lima.<|im_end|>\n"]
        assert "Cusco." in prompts(sft)[0]


def test_parts_may_hold_their_text_under_value(plan):
    turns = [turn | {"content": [{"type": "text", "value": turn["content"]}]} for turn in COLOUR]
    assert trained(plan("smollm2", {"messages": turns})) == ["Teal.<|im_end|>\n"]


def test_roles_may_be_typed_in_capitals_or_with_spaces(plan):
    turns = [turn | {"role": f" {turn['role'].upper()}"} for turn in COLOUR]
    assert trained(plan("smollm2", {"messages": turns})) == ["Teal.<|im_end|>\n"]


def test_a_null_argument_is_trained_where_the_tool_takes_null(plan):
    properties = {"due": {"type": ["string", "null"]}, "pad": {"type": "string"}}
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"properties": properties}}}]
    call = {"function": {"name": "add", "arguments": {"due": None, "pad": None}}}
    (text,) = trained(
        plan("qwen2_5", {"messages": [user("q"), assistant("") | {"tool_calls": [call]}], "tools": tools})
    )
    assert '"arguments": {"due": null}}' in text


def test_unless_the_job_says_so_a_rows_columns_decide_whether_it_is_a_chat(plan):
    rows = [{"question": "q"}, {"problem": "q"}, {"prompt": "q", "system": "S"}, {"prompt": "q"}]
    rows = [row | {"answer": "a"} for row in rows]

    def as_chats(template, *rows, **settings):
        return ["<|im_start|>user\nq" in text for text in prompts(plan(template, *rows, **settings))]

    for settings in (ONLINE, {}):
        assert as_chats("smollm2", *rows, **settings) == [True, True, True, False]
        assert [as_chats("smollm2", row, **settings) for row in rows] == [[True], [True], [True], [False]]
        assert as_chats("smollm2", *rows, data={"chat": False}, **settings) == [False] * 4
        assert as_chats(None, *rows, **settings) == [False] * 4
    assert as_chats("smollm2", rows[2], rows[2] | {"system": ""}) == [True, True]
    assert trained(plan("smollm2", {"text": "ab", "problem": "q"})) == ["b</s>"]
    assert "system\nS<|im_end|>" in prompts(plan("smollm2", rows[2], **ONLINE))[0]
    assert plan("smollm2", rows[0], **ONLINE).train.prompts[0].row == Row(
        prompt="q", answer="a", as_written={"question": "q"}, chat=True
    )


def test_a_large_set_is_accepted_or_refused_at_the_start_as_a_small_one_is(plan, monkeypatch):
    monkeypatch.setattr("paceline.services.plan.data.SMALL_ROWS", 0)
    monkeypatch.setattr("paceline.services.data.large_sets._SAMPLED_ROWS", 1)
    monkeypatch.setattr("paceline.services.data.large_sets._LONGEST_ROWS", 1)
    assert trained(plan("llama3_1", {"messages": CALLED, "tools": TOOLS}))[0].startswith('{"name": "add"')
    long = {"messages": [user("q" * 200), assistant("a")]}
    for template, text in (("qwen3", "1</think>lost</think>3"), ("qwen3_5_nothink", REASONED)):
        with pytest.raises(BadInput, match="line 2"):
            plan(template, long, {"messages": [user("q"), assistant(text)]})


def test_a_job_may_bring_its_own_template(plan, tmp_path):
    (file := tmp_path / "own.jinja").write_bytes(b"\xef\xbb\xbf" + source_of("qwen2_5").encode())
    own = plan("smollm2", {"messages": COLOUR}, chat_template="own.jinja")
    assert ("You are Qwen" in prompts(own)[0], trained(own)) == (True, ["Teal.<|im_end|>\n"])
    file.write_text(source_of("gemma3"))
    with pytest.raises(BadInput, match="'<end_of_turn>', which is no token"):
        plan("smollm2", {"messages": COLOUR}, chat_template="own.jinja")
    for text, message in (("{% for turn in messages %}", "is no Jinja"), ("chatml", "reads 'messages'")):
        file.write_text(text)
        with pytest.raises(BadInput, match=f"chat_template: .*own.jinja.*{message}"):
            plan(None, {"messages": COLOUR}, chat_template="own.jinja")


def test_under_lora_a_stop_token_that_a_frozen_head_cannot_single_out_is_refused(plan, model_with, tmp_path):
    check_stop_tokens(plan("smollm2", {"messages": COLOUR}, lora={}))
    model, tokenizer = AutoModelForCausalLM.from_pretrained(model_with("smollm2")), tokenizer_of("smollm2")
    with torch.no_grad():
        stop = model.lm_head.weight[tokenizer.convert_tokens_to_ids("<|im_end|>")]
        model.lm_head.weight[3:17] = stop + 1e-4 * torch.randn(14, len(stop))
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "blank")
    blank = functools.partial(plan, "smollm2", {"messages": COLOUR}, model=str(tmp_path / "blank"))
    with pytest.raises(BadInput, match=r"'<\|im_end\|>' .* 14 other tokens.*lora.train_in_full: \[lm_head\]"):
        check_stop_tokens(blank(lora={}))
    check_stop_tokens(blank(lora={"train_in_full": "lm_head"}))


def test_the_values_that_peers_write_for_no_truncation_are_accepted():
    assert RolloutSpec(top_p=1, top_k=-1) == RolloutSpec(top_p="1.0", top_k="0", min_p=None) == RolloutSpec()
    with pytest.raises(ValueError, match="'min_p' is not allowed, except as 0"):
        RolloutSpec(min_p=0.1)


@pytest.mark.parametrize(
    ("template", "sampled", "text", "answer"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>Take 8.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>-3<|return|>",
            "<think>Take 8.</think>-3",
            "-3",
        ),
        ("gptoss", "<|channel|>analysis<|message|>Perhaps 41", "<think>Perhaps 41", None),
        ("gemma4_v2", "<|channel>thought\nSo.<channel|>42<turn|>", "<think>\nSo.</think>42", "42"),
        ("qwen3_5_think", "So.\n</think>\n\n42<|im_end|>", "<think>\nSo.\n</think>\n\n42", "42"),
        ("qwen3_5_think", "It might be 42", "<think>\nIt might be 42", None),
        ("qwen2_5", "No <think> tags. 4", "No <think> tags. 4", "No <think> tags. 4"),
        ("gptoss", "<|channel|>analysis<|message|>See </think>. 41", "<think>See </think>. 41", None),
        ("gptoss", "<|channel|>final <|constrain|>json<|message|>{}<|return|>", "{}", "{}"),
        ("qwen3_5_nothink", "42<|im_end|>", "42", "42"),
        ("smollm2", "<answer>42</answer> and so", "<answer>42</answer>", "<answer>42</answer>"),
    ],
)
def test_rewards_get_a_reply_whole_and_its_answer_apart(template, sampled, text, answer):
    chat, row = chat_of(template, stop_strings=["</answer>"]), Row(prompt="Use <think> tags.", chat=True)
    prompt = ids_of(chat.tokenizer, chat.render_prompt([user(row.prompt)], "", None, None))
    assert chat.parse(ids_of(chat.tokenizer, sampled), prompt, row)[:2] == (text, answer)


@pytest.mark.parametrize(
    "prompt", ["Assistant: <think>", "Assistant: <think>\nLet me see,", [user("q"), assistant("<think>So")]]
)
def test_reasoning_that_the_row_opens_must_close_too(prompt):
    chat, row = chat_of("smollm2"), Row(prompt=prompt)
    cut, whole = (chat.parse(ids_of(chat.tokenizer, text), [], row) for text in (" 41", " 41</think>42"))
    assert (cut[:2], whole[:2]) == ((" 41", None), (" 41</think>42", "42"))


def test_held_out_rows_that_are_trained_on_are_left_out_unless_eval_names_their_source(plan, tmp_path):
    rows = [{"prompt": f"q{number}", "answer": "a"} for number in range(6)]
    mixed = plan(None, *rows[:4], data={"eval": write(tmp_path / "test.jsonl", rows[2:])}, **ONLINE)
    assert ([prompt.row.prompt for prompt in mixed.held_out.prompts], mixed.eval_is_held_out) == (
        ["q4", "q5"],
        True,
    )
    assert "left out 2 of the 4 rows of data.eval" in mixed.warnings[0]
    first = plan(None, *rows[:4], data={"eval": "test.jsonl"}, eval={"prompts": 1}, **ONLINE)
    assert [prompt.row.prompt for prompt in first.held_out.prompts] == ["q4"]
    assert plan(None, *rows, data={"eval": "test.jsonl"}, **ONLINE).held_out.prompts == []
    same = plan(None, *rows, data={"eval": "rows.jsonl"}, **ONLINE)
    assert (len(same.held_out.prompts), same.eval_is_held_out) == (6, False)
