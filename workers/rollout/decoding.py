"""Batched decoding on a transformers model, one token at a time, with a key-value cache."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from protocol.batch import Completion
from protocol.messages import SampleRequest


class Decoding:
    """`completions` follow the request's samples in order, and grow with each `advance`."""

    def __init__(self, model: Any, request: SampleRequest, stop_ids: Collection[int]) -> None:
        self._model, self._request, self._stop_ids = model, request, stop_ids
        self._prompts = [group.prompt_ids for group in request.groups for _ in group.seeds]
        # A sample draws from its own generator, so it does not depend on its neighbours in the batch.
        self._generators = [np.random.default_rng(seed) for group in request.groups for seed in group.seeds]
        self.completions = [Completion([], [], [], truncated=True) for _ in self._prompts]
        self.unfinished = list(range(len(self._prompts)))
        self._cache: Any = None
        self._cache_version: int | None = None

    @torch.no_grad()
    def advance(self, version: int) -> None:
        logits = self._decode() if version == self._cache_version else self._prefill()
        self._cache_version = version
        continuing = []
        for place, (sample, token, logprob) in enumerate(
            zip(self.unfinished, *self._draw(logits), strict=True)
        ):
            completion = self.completions[sample]
            completion.ids.append(token)
            completion.logprobs.append(logprob)
            completion.versions.append(version)
            if token in self._stop_ids:
                self.completions[sample] = completion._replace(truncated=False)
            elif len(completion.ids) < self._request.max_new_tokens:
                continuing.append(place)
        if 0 < len(continuing) < len(self.unfinished):
            self._keep(continuing)
        self.unfinished = [self.unfinished[place] for place in continuing]

    def _prefill(self) -> torch.Tensor:
        """Each distinct sequence once, padded on the left; its cache is then copied to its samples."""
        distinct: dict[tuple[int, ...], int] = {}
        rows = [
            distinct.setdefault((*self._prompts[sample], *self.completions[sample].ids), len(distinct))
            for sample in self.unfinished
        ]
        longest = max(map(len, distinct))
        ids = self._tensor([[0] * (longest - len(tokens)) + list(tokens) for tokens in distinct])
        self._mask = self._tensor([[0] * (longest - len(tokens)) + [1] * len(tokens) for tokens in distinct])
        self._cache = None
        logits = self._forward(ids)
        self._keep(rows)
        return logits[rows]

    def _decode(self) -> torch.Tensor:
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        return self._forward(self._tensor([self.completions[sample].ids[-1:] for sample in self.unfinished]))

    def _forward(self, ids: torch.Tensor) -> torch.Tensor:
        output = self._model(
            input_ids=ids,
            attention_mask=self._mask,
            position_ids=(self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :],
            past_key_values=self._cache,
            use_cache=True,
            logits_to_keep=1,
        )
        self._cache = output.past_key_values
        return output.logits[:, -1].float()

    def _draw(self, logits: torch.Tensor) -> tuple[list[int], list[float]]:
        logprobs = (logits / (self._request.temperature or 1.0)).log_softmax(1)
        if self._request.temperature == 0:
            tokens = logprobs.argmax(1, keepdim=True)
        else:
            cumulative = logprobs.exp().cumsum(1, dtype=torch.float64)
            draws = cumulative.new_tensor([[self._generators[sample].random()] for sample in self.unfinished])
            tokens = torch.searchsorted(cumulative, draws * cumulative[:, -1:])
        return tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist()

    def _keep(self, rows: list[int]) -> None:
        self._cache.batch_select_indices(self._tensor(rows))
        self._mask = self._mask[rows]

    def _tensor(self, values: list) -> torch.Tensor:
        return torch.tensor(values, device=self._model.device)
