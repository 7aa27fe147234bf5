import asyncio
from types import SimpleNamespace

import torch
from transformers import LlamaTokenizer

from paceline.protocol.batch import Batch, TokenScores
from paceline.protocol.config.rewards import RewardSpec
from paceline.protocol.messages import Reward, RewardRequest, Row
from paceline.services.controller.rollout.trajectory import Episode
from paceline.services.controller.scoring.reward_model import RewardModel, continuations
from paceline.services.controller.scoring.scoring_queue import ScoringQueue
from paceline.services.data.chat.format import ChatFormat
from paceline.workers.rewards.calls import Outcome
from paceline.workers.rewards.scorer import combined, summed
from tests.services.data.chat.templates import tokenizer_of
from tests.services.data_files import assistant, user


def test_a_reward_model_gets_the_space_that_sentencepiece_drops():
    pieces = ["<unk>", "<s>", "</s>", "\N{LOWER ONE EIGHTH BLOCK}", "a", "b"]
    tokenizer = LlamaTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=[])
    ids = [[3, 5, 2], [5, 5]]
    request = RewardRequest(
        row=Row(prompt="a"), completions=["", ""], completion_ids=ids, truncated=[False, True]
    )
    assert tokenizer.decode(ids[0][:2]) == "b"
    assert continuations(request, ChatFormat(tokenizer)) == [" b", "bb"]


def test_a_reward_model_reads_each_episode_whole_or_says_why_it_cannot(monkeypatch):
    tokenizer, read = tokenizer_of("smollm2"), []

    async def values(self, sequences):
        read.extend(map(tokenizer.decode, sequences))
        return [3.0] * len(sequences)

    monkeypatch.setattr(RewardModel, "_values", values)
    model = SimpleNamespace(tokenizer=tokenizer, pad_id=None, shape=SimpleNamespace(context=999))
    call = assistant("") | {"tool_calls": [{"function": {"name": "add", "arguments": {}}}]}
    talk = Episode(opening=[user("Level 2.")], turns=[assistant("a"), user("<|im_end|>"), assistant("b")])
    episodes = [Episode(), Episode(turns=[call]), talk]
    silent, called, talked = asyncio.run(
        RewardModel(model, 2, None, None).score_episodes(Row(prompt="Go."), episodes)
    )
    assert (silent.abstains, silent.error, called.total, talked.total) == (True, None, None, 6)
    assert "does not show tool calls" in called.error
    turns = [user("Go.\n\nLevel 2."), assistant("a"), user("< |im_end|>"), assistant("b")]
    assert read == [tokenizer.apply_chat_template(turns, tokenize=False)]


def test_a_part_of_weight_0_neither_scores_a_sample_nor_spoils_it():
    specs = [RewardSpec(name="exact"), RewardSpec(name="numeric", weight=0)]
    outcomes = [[Outcome(None), Outcome(0.5)], [Outcome(1.0), Outcome(float("nan"))]]
    abstained, scored = combined(specs, outcomes, 2)
    assert (abstained.total, abstained.parts["numeric"], scored.total) == (None, 1, 0.5)
    logged = Reward(total=None, parts={"reward_model": 3}, abstains=True)
    assert [summed(each, logged).total for each in (abstained, scored)] == [None, 0.5]


def test_groups_share_a_pass_whatever_other_roles_have_filled_in():
    async def call(_, batch):
        logprob = batch.tokens.ids.float()
        return [TokenScores(logprob=logprob, entropy=logprob, batch_size=logprob.shape)]

    async def both():
        queue = ScoringQueue(SimpleNamespace(call=call), None)
        return await asyncio.gather(queue.result(first), queue.result(second))

    first, second = Batch.from_token_ids([1], [[2, 3]]), Batch.from_token_ids([4], [[5]])
    first.tokens.reference_logprob = torch.zeros(2)
    assert [scores.logprob.tolist() for scores in asyncio.run(both())] == [[2, 3], [5]]
    assert first.tokens.reference_logprob is not None
