import asyncio
from types import SimpleNamespace

import torch
from transformers import LlamaTokenizer

from paceline.protocol.batch import Batch, TokenScores
from paceline.protocol.config.rewards import RewardSpec
from paceline.protocol.messages import Reward, RewardRequest, Row
from paceline.services.controller.scoring.reward_model import continuations
from paceline.services.controller.scoring.scoring_queue import ScoringQueue
from paceline.services.data.chat.format import ChatFormat
from paceline.workers.rewards.calls import Outcome
from paceline.workers.rewards.scorer import combined, summed


def test_a_reward_model_gets_the_space_that_sentencepiece_drops():
    pieces = ["<unk>", "<s>", "</s>", "\N{LOWER ONE EIGHTH BLOCK}", "a", "b"]
    tokenizer = LlamaTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=[])
    ids = [[3, 5, 2], [5, 5]]
    request = RewardRequest(
        row=Row(prompt="a"), completions=["", ""], completion_ids=ids, truncated=[False, True]
    )
    assert tokenizer.decode(ids[0][:2]) == "b"
    assert continuations(request, ChatFormat(tokenizer)) == [" b", "bb"]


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
