"""Reward files that were written for verl and TRL must work unchanged."""

import importlib.util

import pytest

from paceline.protocol.config.rewards import RewardSpec
from paceline.protocol.errors import BadInput
from paceline.protocol.messages import Row
from paceline.workers.rewards.calls import Context
from paceline.workers.rewards.scorer import without_samples
from tests.workers.rewards.in_process import Scorer
from tests.workers.rewards.rig import in_pool, own, request, setup, totals

ASKED = [{"role": "user", "content": "2 + 2?"}]
VERL_ROW = Row(
    prompt=ASKED,
    answer="4",
    columns={"data_source": "sums", "reward_model": {"ground_truth": 4}, "extra_info": {"index": 3}},
)
EPISODE = [
    {"role": "assistant", "content": "", "tool_calls": []},
    {"role": "tool", "content": "4"},
    {"role": "tool", "content": "4"},
    {"role": "assistant", "content": "x"},
]


@pytest.fixture
def received(tmp_path):
    """Returns the arguments that a function with these parameters gets."""

    def received(parameters, returned, request, context=None, **keys):
        source = f"seen = []\ndef f({parameters}):\n  seen.append(locals())\n  return {returned}"
        scorer = Scorer([own(tmp_path, source, **keys)], context)
        assert [reward.error for reward in scorer.score(request)] == [None] * len(request.completions)
        return scorer.functions[0].function.__globals__["seen"][-1]

    return received


def test_verl_gets_its_four_arguments_in_their_own_types(received):
    seen = received(
        "data_source, solution_str, ground_truth, extra_info=None, **rest", 1, request("x", row=VERL_ROW)
    )
    assert seen == {
        "data_source": "sums",
        "solution_str": "x",
        "ground_truth": 4,
        "extra_info": {"index": 3, "num_turns": 2, "rollout_reward_scores": {}},
        "rest": {},
    }


def test_verl_takes_the_answer_of_any_other_row_and_counts_turns_its_way(received):
    seen = received("data_source, solution_str, ground_truth, extra_info", 1, request("x", turns=[EPISODE]))
    assert (seen["data_source"], seen["ground_truth"], seen["extra_info"]["num_turns"]) == ("", "4", 4)


def test_verls_batch_form_gets_lists(received):
    parameters = "data_sources, solution_strs, ground_truths, extra_infos"
    seen = received(parameters, "[1, {'score': 0}]", request("x", "y", row=VERL_ROW))
    assert (seen["solution_strs"], seen["ground_truths"]) == (["x", "y"], [4, 4])


def test_the_numbers_beside_a_score_are_logged_and_not_summed(tmp_path):
    source = """
        import numpy as np
        def compute_score(solution_str, ground_truth):
            if not solution_str:
                return {"acc": 1}
            return {"score": np.float32(-1), "acc": True, "pred": "7", "steps": np.ones(2), "none": None}
    """
    own(tmp_path, source)
    reward, failed = Scorer([RewardSpec(name=f"{tmp_path}/mine.py", weight=2)]).score(request("x", ""))
    assert (reward.total, reward.parts) == (-2, {"compute_score": -1, "compute_score/acc": 1})
    assert "a dict without 'score'" in failed.error


def test_verls_own_gsm8k_file_scores_unchanged():
    if (package := importlib.util.find_spec("verl")) is None:
        pytest.skip("needs verl")
    file = f"{package.submodule_search_locations[0]}/utils/reward_score/gsm8k.py"
    scorer = Scorer([RewardSpec(name=file, options={"format_score": 0.1})])
    assert totals(scorer.score(request("#### 4", "#### 5", "4"))) == [1, 0.1, 0]


def test_options_take_the_type_of_their_parameter_or_else_of_their_looks(received):
    options = {
        "a": "5",
        "b": "5",
        "c": "5",
        "d": "1e-3",
        "e": "False",
        "g": "007",
        "h": {"k": ["1", None, "no"]},
    }
    seen = received("solution_str, a: str, c: float, h: dict, b='', **rest", 1, request("x"), options=options)
    assert repr([seen[key] for key in "abch"]) == repr(["5", "5", 5.0, {"k": [1, None, "no"]}])
    assert repr([seen["rest"][key] for key in "deg"]) == repr([0.001, False, "007"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bonsu": 1}, "takes no option 'bonsu'; did you mean 'bonus'"),
        ({"bonus": "much"}, "option 'bonus': input should be a valid number"),
        ({"solution_str": "x"}, "from each sample"),
    ],
)
def test_an_option_that_the_function_cannot_use_is_refused(tmp_path, options, message):
    with pytest.raises(BadInput, match=message):
        Scorer([own(tmp_path, "def f(solution_str, bonus: float = 0): ...", options=options)])


def test_trl_gets_the_group_with_a_list_for_each_column(received):
    parameters = "prompts, completions, completion_ids, trainer_state, **rest"
    seen = received(parameters, "[1, 2]", request("x", "y", step=3), Context(steps=9))
    assert (seen["prompts"], seen["completions"]) == (["2 + 2?"] * 2, ["x", "y"])
    assert seen["completion_ids"] == [[7, 2]] * 2
    assert (seen["trainer_state"].global_step, seen["trainer_state"].max_steps) == (3, 9)
    assert (seen["rest"]["answer"], seen["rest"]["tests"]) == (["4"] * 2, [["a", "b"]] * 2)


@pytest.mark.parametrize(
    ("asked", "context", "completion"),
    [
        (request("x", row=VERL_ROW), Context(), EPISODE[-1:]),
        (request("x", row=Row(prompt="2 + 2?", chat=True)), Context(), EPISODE[-1:]),
        (request("x", turns=[EPISODE]), Context(), EPISODE),
    ],
    ids=["conversation", "chat", "episode"],
)
def test_trl_gets_conversations_where_the_model_saw_one(received, asked, context, completion):
    seen = received("prompts, completions", "[1]", asked, context)
    assert seen == {"prompts": [ASKED], "completions": [completion]}


def test_none_and_nan_from_trl_leave_the_other_parts(tmp_path):
    source = "import numpy\ndef f(completions, **_): return numpy.array([2, None, numpy.nan], dtype=object)"
    scorer = Scorer([own(tmp_path, source, weight=0.5, label="mine"), RewardSpec(name="numeric")])
    rewards = scorer.score(request("4", "4", "4"))
    assert totals(rewards) == [2, 1, 1]
    assert rewards[1].parts == {"mine": None, "numeric": 1}
    assert [reward.error for reward in rewards] == [None, None, "reward 'mine' gave NaN"]


def test_what_trl_rewards_log_becomes_parts(tmp_path):
    source = """
        def f(completions, log_metric, log_extra, **_):
            log_metric("share", 0.25)
            log_extra("size", [len(text) for text in completions])
            log_extra("text", completions)
            return [1, 0]
    """
    _, second = Scorer([own(tmp_path, source)]).score(request("x", "yy"))
    assert second.parts == {"f": 0, "f/share": 0.25, "f/size": 2}


@pytest.mark.parametrize(
    ("returned", "message"),
    [("[1]", "1 rewards for 2 completions"), ("1", "not a list"), ("[1, 'a']", "not a number or None")],
)
def test_a_trl_reward_must_give_one_number_each(tmp_path, returned, message):
    rewards = Scorer([own(tmp_path, f"def f(completions): return {returned}")]).score(request("x", "y"))
    assert [message in reward.error for reward in rewards] == [True, True]


@pytest.mark.parametrize(
    "source",
    [
        "def f(completion_ids, **kwargs): return len(completion_ids)",
        "def f(completion_ids, **kwargs): return [len(ids) for ids in completion_ids]",
        "async def f(completion_ids, **kwargs): return [len(ids) for ids in completion_ids]",
        "def f(**kwargs): return map(len, kwargs['completions'])",
        "import functools\nf = functools.partial(lambda completions, size: map(size, completions), size=len)",
        "class R:\n  async def __call__(self, completions): return list(map(len, completions))\nf = R()",
    ],
)
def test_every_kind_of_callable_is_told_apart(tmp_path, source):
    scorer = Scorer([own(tmp_path, source)])
    asked = request("x", "yyy", completion_ids=[[1], [1, 2, 3]])
    assert totals(scorer.score(asked)) == totals(scorer.score(asked)) == [1, 3]


def test_a_column_that_only_some_rows_have_is_none_in_the_others(tmp_path):
    scorer = Scorer([own(tmp_path, "def f(completions, task): return [each is None for each in task]")])
    rows = [Row(prompt="a"), Row(prompt="b", columns={"task": "code"})]
    groups = [(f"row {number}", without_samples(row)) for number, row in enumerate(rows)]
    scorer.functions[0].check_rows(groups)
    assert [scorer.score(request("x", row=row))[0].total for row in rows] == [1, 0]
    with pytest.raises(BadInput, match="row 0: reward 'f' needs 'task', which every row lacks"):
        scorer.functions[0].check_rows(groups[:1])


def test_the_rewards_that_trl_ships_work_in_the_pool(tmp_path):
    pytest.importorskip("trl")
    source = """
        from trl import rewards
        from trl.rewards import accuracy_reward, reasoning_accuracy_reward, think_format_reward
        cosine = rewards.get_cosine_scaled_reward(max_len=4)
        repeats = rewards.get_repetition_penalty_reward(ngram_size=1)
        overlong = rewards.get_soft_overlong_punishment(4, 2)
    """
    expected = {
        "accuracy_reward": [1, 0],
        "reasoning_accuracy_reward": [1, 0],
        "think_format_reward": [1, 0],
        "cosine": [0.75, -0.5],
        "repeats": [0, -0.75],
        "overlong": [0, -1],
    }
    asked = request(
        r"<think>Half.</think> \boxed{0.5}",
        r"\boxed{2}",
        row=Row(prompt=ASKED, columns={"solution": r"$\frac{1}{2}$"}),
        completion_ids=[[1, 2], [1] * 4],
    )
    specs = [own(tmp_path, source, name) for name in expected]
    (rewards,) = in_pool(setup(*specs, processes=1, seconds=600), asked)
    assert {name: [reward.parts[name] for reward in rewards] for name in expected} == expected
