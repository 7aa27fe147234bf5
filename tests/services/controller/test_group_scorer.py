"""From sampled ids to the built-in rewards, under published chat templates."""

from types import SimpleNamespace

import pytest

from paceline.protocol.batch import Batch, Completion
from paceline.protocol.config.rewards import RewardSpec
from paceline.protocol.config.rollout import RolloutSpec
from paceline.protocol.messages import Row
from paceline.services.controller.scoring.group_scorer import GroupScorer
from tests.services.data.chat.templates import chat_of, ids_of
from tests.workers.rewards.in_process import Scorer

QUESTION = [{"role": "user", "content": "?"}]
FORMAT = RewardSpec(name="regex", options={"pattern": "(?s)^<think>.*</think>"})


def scored(template, sampled, answer, reward):
    chat = chat_of(template)
    prompt, ids = (ids_of(chat.tokenizer, t) for t in (chat.render_prompt(QUESTION, "", None, None), sampled))
    batch = Batch.of_group(prompt, [Completion(ids, [0.0] * len(ids), [0] * len(ids), False)])
    row = Row(prompt=QUESTION, answer=answer)
    scorer = SimpleNamespace(_chat=chat, _job=SimpleNamespace(rollout=RolloutSpec()))
    request = GroupScorer._reward_request(scorer, row, batch, ())
    return Scorer([RewardSpec(name=reward), FORMAT]).score(request)[0]


@pytest.mark.parametrize(
    ("reward", "thought", "reply"),
    [
        ("math", "Add them.", "42"),
        ("numeric", "Take 8 from 5.", "-3"),
        ("numeric", "Perhaps \\boxed{41}. No.", "It is 42."),
        ("choice", "Compare them.", "B"),
        ("exact", "Easy.", "Lima"),
    ],
)
def test_reasoning_in_special_tokens_is_told_from_the_answer(reward, thought, reply):
    analysis = f"<|channel|>analysis<|message|>{thought}<|end|>"
    sampled = f"{analysis}<|start|>assistant<|channel|>final<|message|>{reply}<|return|>"
    assert scored("gptoss", sampled, reply, reward).parts == {reward: 1, "regex": 1}


def test_reasoning_that_the_template_opened_holds_an_answer_only_once_it_is_closed():
    closed = scored("qwen3_5_think", "Six sevens.\n</think>\n\n42<|im_end|>", "42", "math")
    assert closed.parts == {"math": 1, "regex": 1}
    cut_off = scored("qwen3_5_think", "It might be \\boxed{42}, but", "42", "math")
    assert (cut_off.parts, cut_off.unparsed) == ({"math": 0, "regex": 0}, True)
