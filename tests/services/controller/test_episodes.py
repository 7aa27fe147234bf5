"""Episodes run under Qwen3's template and a real environment worker, with scripted replies."""

import asyncio
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

from paceline.protocol.batch import Completion
from paceline.protocol.config.job import JobSpec
from paceline.protocol.messages import Row, Sampling
from paceline.services.controller.rollout.episodes.scripted import local_runner
from paceline.services.controller.rollout.group_batch import group_batch
from paceline.services.controller.rollout.trajectory import as_opened
from paceline.services.data.chat.observations import ObservationEncoder
from paceline.services.data.order import Draw
from paceline.services.data.prompt_set import Prompt
from paceline.services.plan.episodes import tool_schemas
from tests.services.data.chat.templates import chat_of, ids_of

CODE = """
def double(n: int) -> int:
    return 2 * n

def essay() -> str:
    return "x" * 5000

class Game:
    def reset(self, answer):
        self.secret = int(answer)
        return f"It has {len(answer)} digit."

    def step(self, reply):
        return ("Right.", 1, True) if int(reply[-1]) == self.secret else ("Again.", -0.25, False)
"""
CALL = '<think>\nHm.\n</think>\n\n<tool_call>\n{"name": "double", "arguments": {"n": 21}}\n</tool_call>'
RESULT = "\n<|im_start|>user\n<tool_response>\n42\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
END = "<|im_end|>"


class Script:
    """It stands for the rollout service. Each turn comes from the next version of the weights."""

    def __init__(self, tokenizer, scripts):
        self._tokenizer, self._scripts = tokenizer, scripts
        self.seen = [[] for _ in scripts]

    async def generate(self, request, on_group, affinity):
        for turn in request.groups:
            episode = turn.key // (affinity.size // len(self._scripts))
            seen = self.seen[episode]
            whole = ids_of(self._tokenizer, self._scripts[episode][len(seen)] + END)
            ids = whole[: turn.max_new_tokens]
            completion = Completion(ids, [-1.0] * len(ids), [3 + len(seen)] * len(ids), ids != whole)
            seen.append([*turn.prompt_ids, *ids])
            on_group(turn.key, [completion])


@pytest.fixture
def play(tmp_path):
    (file := tmp_path / "game.py").write_text(CODE)

    def play(*scripts, tools=(), environment=None, answer="7", **limits):
        named = {
            "tools": [f"{file}:{t}" for t in tools],
            "environment": environment and f"{file}:{environment}",
        }
        settings = {"data": {"train": "rows.jsonl"}, "reward": "exact", "rollout": named | limits}
        job = JobSpec(model="m", **settings)
        schemas = tool_schemas(job)
        chat = chat_of("qwen3")
        observations, tokenizer = (
            ObservationEncoder(chat, schemas, has_environment=bool(environment)),
            chat.tokenizer,
        )
        row = Row(prompt=[{"role": "user", "content": "Go."}], answer=answer)
        ids = tokenizer.apply_chat_template(
            row.prompt, tools=schemas or None, add_generation_prompt=True, return_dict=False
        )
        rollout, groups = Script(tokenizer, scripts), []
        draw = Draw(0, 0, list(range(len(scripts))))
        sampling = Sampling(max_new_tokens=job.rollout.max_new_tokens, temperature=1.0)

        async def generate():
            async with local_runner(job, observations, len(tokenizer), rollout) as runner:
                await runner.generate(
                    [Prompt(row, np.array(ids))], [draw], sampling, lambda *group: groups.append(group)
                )

        asyncio.run(generate())
        ((_, trajectories),) = groups
        batch, episodes = group_batch(trajectories, len(ids)), [each.episode for each in trajectories]
        masks = batch.tokens.loss_mask.split(batch.completion_lengths.tolist())
        parts = list(
            zip(map(np.array, batch.completion_ids()), (mask.numpy() for mask in masks), strict=True)
        )
        return SimpleNamespace(
            batch=batch,
            episodes=episodes,
            seen=rollout.seen,
            trained=[tokenizer.decode(ids[mask]) for ids, mask in parts],
            given=[tokenizer.decode(ids[~mask]) for ids, mask in parts],
            tokenizer=tokenizer,
        )

    return play


def test_a_tools_output_is_masked_and_episodes_of_any_length_share_their_prompt(play):
    played = play([CALL, "42"], ["No idea."], [CALL, CALL, "42"], tools=["double"])
    assert played.trained == [f"{CALL}{END}42{END}", f"No idea.{END}", f"{CALL}{END}{CALL}{END}42{END}"]
    assert played.given == [RESULT, "", RESULT * 2]
    assert [(each.tool_calls, each.replies[-1]) for each in played.episodes] == [
        (1, "42"),
        (0, "No idea."),
        (2, "42"),
    ]
    assert not played.batch.truncated.any()
    tokens = played.batch.tokens
    assert tokens.sampler_logprob.tolist() == (-tokens.loss_mask.float()).tolist()
    assert set(tokens.policy_version.tolist()) == {3, 4, 5}


def test_trained_ids_are_those_sampled_though_the_template_would_drop_earlier_reasoning(play):
    played = play(["<think>\nHm.\n</think>\n\n3", "7"], environment="Game")
    ((first, second),), batch = played.seen, played.batch
    assert second[: len(first)] == first
    assert batch.prompt_ids.tolist() + batch.completion_ids()[0] == second
    assert "Hm." in played.trained[0]
    turns = [{"role": "user", "content": "Go."}, *played.episodes[0].turns]
    assert "Hm." not in played.tokenizer.apply_chat_template(turns, tokenize=False)


def test_an_environment_opens_answers_and_rewards(play):
    played = play(["1", "2", "7"], ["7"], environment="Game")
    assert [episode.own_reward().total for episode in played.episodes] == [0.5, 1]
    assert played.trained == [f"1{END}2{END}7{END}", f"7{END}"]
    assert f"Go.\n\nIt has 1 digit.{END}" in played.tokenizer.decode(played.seen[1][0])


def test_a_malformed_call_is_answered_and_the_episode_goes_on(play):
    played = play(["<tool_call>{oops</tool_call>", CALL, "42"], tools=["double"])
    assert "Error: the tool call is malformed" in played.given[0]
    assert (played.episodes[0].tool_calls, played.episodes[0].failed_tool_calls) == (2, 1)


@pytest.mark.parametrize(
    ("limit", "trained"),
    [
        ({"max_turns": 2}, f"{CALL}{END}" * 2),
        ({"episode_seconds": 1e-9}, f"{CALL}{END}" * 2),
        ({"max_new_tokens": 4}, "<think>\nHm"),
        ({"max_new_tokens": len(CALL) + 20}, CALL + END),  # The result would not fit.
    ],
    ids=["turns", "time", "tokens", "no room"],
)
def test_a_limit_ends_an_episode_as_truncated(play, limit, trained):
    played = play([CALL] * 9, tools=["double"], **limit)
    assert (played.trained, played.batch.truncated.tolist()) == ([trained], [True])
    assert played.batch.tokens.loss_mask[-1]
    assert len(played.batch.tokens) <= limit.get("max_new_tokens", 512)


def test_the_last_allowed_turn_still_earns_its_reward(play):
    played = play(["1", "7"], ["1", "2"], environment="Game", max_turns=2)
    assert [episode.reward for episode in played.episodes] == [0.75, -0.5]
    assert played.batch.truncated.tolist() == [False, True]


def test_a_reply_that_was_cut_off_is_judged_too(play):
    played = play(["1" * 99], environment="Game", max_new_tokens=40)
    assert (played.episodes[0].reward, played.batch.truncated.tolist()) == (-0.25, [True])


def test_a_turn_that_its_own_limit_cuts_is_closed_and_the_episode_goes_on(play):
    played = play(["1" * 99, "7"], environment="Game", max_turn_tokens=5)
    assert (played.trained, played.batch.truncated.tolist()) == ([f"111117{END}"], [False])
    assert f"{END}\n<|im_start|>user\nAgain." in played.given[0]


def test_rewards_get_the_opening_within_the_prompt(play):
    episodes = play(["7"], ["1", "7"], environment="Game").episodes
    assert [each.turns[0]["role"] for each in episodes] == ["assistant"] * 2
    assert as_opened(Row(prompt="Go."), episodes).prompt == [
        {"role": "user", "content": "Go.\n\nIt has 1 digit."}
    ]


def test_an_episodes_answer_is_its_last_reply_without_the_reasoning(play):
    played = play([CALL, "<think>\nSo.\n</think>\n\n42"], ["<think>\nPerhaps 42"], tools=["double"])
    assert [each.answer for each in played.episodes] == ["42", None]


def test_a_long_result_is_cut(play):
    call = '<tool_call>{"name": "essay"}</tool_call>'
    assert "\nxxxxx [cut]\n" in play([call, "Done."], tools=["essay"], max_observation_tokens=5).given[0]


def test_a_failing_environment_leaves_its_episode_unscored(play):
    broken, whole = (each.own_reward() for each in play(["x"], ["7"], environment="Game").episodes)
    assert (broken.total, whole.total) == (None, 1)
    assert "Game.step raised ValueError" in broken.error
    unborn = play(["7"], ["7"], environment="Game", answer="seven")
    assert unborn.trained == ["", ""]
    assert "Game.reset raised" in unborn.episodes[0].own_reward().error


def test_a_completions_sampling_masks_survive_the_way_between_actors():
    masks = [np.array([4, 9]), np.array([5]), np.array([6, 7, 8])]
    sent = Completion([4, 5, 6], [-1.0, 0.0, -2.0], [1, 1, 2], True, masks)
    got = pickle.loads(pickle.dumps(sent))
    assert got[:4] == sent[:4]
    assert [mask.tolist() for mask in got.sampling_masks] == [[4, 9], [5], [6, 7, 8]]
