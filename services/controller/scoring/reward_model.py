"""The job's reward model scores a group here."""

import math
import sys
from collections.abc import Sequence

from paceline.protocol.batch import Batch
from paceline.protocol.config.job import MODEL_REWARD
from paceline.protocol.errors import BadInput
from paceline.protocol.messages import Reward, RewardRequest, Row
from paceline.services.controller.groups.stateless_role import StatelessRole
from paceline.services.controller.rollout.trajectory import Episode, opened
from paceline.services.controller.scoring.scoring_queue import ScoringQueue
from paceline.services.data.chat.format import ChatFormat, Ids
from paceline.services.data.rows.examples import joined
from paceline.services.data.tokenized_examples import ExampleEncoder, shared_length
from paceline.services.plan.pretrained import Pretrained
from paceline.workers.actors.model_actors import RankActor

_WHERE = "the reward model"


class RewardModel:
    """It reads text through its own template and tokenizer, as a `reward_model` job encodes its pairs."""

    def __init__(
        self, model: Pretrained, weight: float, policy_chat: ChatFormat, ranks: StatelessRole
    ) -> None:
        self._model, self._weight, self._policy_chat = model, weight, policy_chat
        self._chat = ChatFormat(model.tokenizer)
        self._encoder = ExampleEncoder(self._chat, sys.maxsize)
        self._queue = ScoringQueue(ranks, RankActor.score)

    async def score(self, request: RewardRequest) -> list[Reward]:
        row = request.row
        completions = continuations(request, self._policy_chat) if row.is_raw_text else request.completions
        example = joined(row.prompt, completions, chat=row.chat)
        return await self._rewards(self._encoder.sequences(example, _WHERE))

    async def score_episodes(self, row: Row, episodes: Sequence[Episode]) -> list[Reward]:
        """It reads each as one conversation: the row's prompt, and all the turns after it."""
        rewards: dict[int, Reward] = {}
        sequences: dict[int, Ids] = {}
        for place, episode in enumerate(episodes):
            if not episode.turns:  # The model never replied, and the episode's own error says why.
                rewards[place] = Reward(total=None, parts={MODEL_REWARD: None}, abstains=True)
                continue
            try:
                sequences[place] = self._episode_ids(row, episode)
            except BadInput as error:  # An agent's turns are not known before the job starts.
                rewards[place] = self._reward(math.nan, str(error))
        rewards |= zip(sequences, await self._rewards(list(sequences.values())), strict=True)
        return [rewards[place] for place in range(len(episodes))]

    def _episode_ids(self, row: Row, episode: Episode) -> Ids:
        if any("tool_calls" in turn for turn in episode.turns):
            self._chat.template.check_tool_use(_WHERE)
        prompt, turns = opened(row, self._chat.escaped(episode.opening)), self._chat.escaped(episode.turns)
        (ids,) = self._encoder.sequences(joined(prompt, [turns], chat=True), _WHERE)
        return ids

    async def _rewards(self, sequences: list[Ids]) -> list[Reward]:
        for ids in sequences:  # transformers reads the score at the last token that is no padding.
            while len(ids) > 1 and ids[-1] == self._model.pad_id:
                ids.pop()
        context = self._model.shape.context
        values = iter(await self._values([ids for ids in sequences if len(ids) <= context]))
        return [
            self._reward(next(values)) if len(ids) <= context else self._too_long(ids) for ids in sequences
        ]

    def _too_long(self, ids: list[int]) -> Reward:
        """Such a sample has passed a limit. Left unscored, it would escape every penalty."""
        error = f"a sample of {len(ids):,} tokens is past the reward model's {self._model.shape.context:,}"
        return self._reward(math.nan, error).model_copy(update={"is_at_fault": bool(self._weight)})

    async def _values(self, sequences: list[list[int]]) -> list[float]:
        if not sequences:
            return []
        if shared := shared_length(sequences):
            batch = Batch.from_token_ids(sequences[0][:shared], [ids[shared:] for ids in sequences])
        else:
            batch = Batch.joined([Batch.from_token_ids(ids, [[]]) for ids in sequences])
        batch = batch.with_score_token()
        return (await self._queue.result(batch)).value[batch.tokens.loss_mask].tolist()

    def _reward(self, value: float, error: str = "the reward model gave NaN or infinity") -> Reward:
        if not self._weight:
            return Reward(
                total=None, parts={MODEL_REWARD: value if math.isfinite(value) else None}, abstains=True
            )
        if math.isfinite(value):
            return Reward(total=self._weight * value, parts={MODEL_REWARD: value})
        return Reward(total=None, parts={MODEL_REWARD: None}, error=error)


def continuations(request: RewardRequest, chat: ChatFormat) -> list[str]:
    """Decoded alone, a SentencePiece completion loses the space that parts it from its prompt."""
    (word,), tokenizer = chat.encode("a"), chat.tokenizer
    texts = tokenizer.batch_decode(
        [word + chat.without_stop(ids) for ids in request.completion_ids], skip_special_tokens=True
    )
    return [text.removeprefix(tokenizer.decode(word)) for text in texts]
