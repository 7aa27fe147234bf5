"""Batched decoding on a transformers model, one token at a time, with its KV cache or recurrent state."""

import inspect
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np
import torch

from paceline.protocol.batch import Completion
from paceline.protocol.messages import BAN, SampleRequest
from paceline.workers.rollout.route_recorder import RouteRecorder
from paceline.workers.rollout.stop_strings import StopStrings


def tolerates_padding(model: Any) -> bool:
    """Recurrent layers zero their padded inputs, which a projection's bias turns into a signal again."""
    if getattr(model.config.get_text_config(), "attn_temperature_tuning", False):
        return False  # Llama 4 would count the padding among its positions.
    linears = (module for module in model.modules() if isinstance(module, torch.nn.Linear))
    return not model._is_stateful or all(linear.bias is None for linear in linears)


def _top_k(logprobs: torch.Tensor, count: int) -> torch.Tensor:
    """Keeps the `count` likeliest tokens of each row, and any that tie with the last, as vLLM does."""
    least = logprobs.topk(min(count, logprobs.shape[1])).values[:, -1:]
    return logprobs.masked_fill(logprobs < least, -torch.inf).log_softmax(1)


def _nucleus(logprobs: torch.Tensor, top_p: float) -> torch.Tensor:
    """Keeps the fewest likeliest tokens of each row whose probabilities reach `top_p`."""
    ordered, order = logprobs.exp().sort(dim=1, descending=True, stable=True)
    is_beyond = ordered.cumsum(1) - ordered >= top_p
    return logprobs.masked_fill(is_beyond.scatter(1, order, is_beyond), -torch.inf).log_softmax(1)


class Decoding:
    """`completions` follow the request's samples in order, and grow with each `advance`."""

    def __init__(
        self,
        model: Any,
        request: SampleRequest,
        stop_ids: Collection[int],
        stop_strings: StopStrings,
        banned_ids: Sequence[int] = (),
    ) -> None:
        self._banned_ids = list(banned_ids)
        self._stop_strings = [
            stop_strings.with_strings(group.stop) for group in request.groups for _ in group.seeds
        ]
        self._model, self._request, self._stop_ids = model, request, stop_ids
        self._prompts = [list(group.prompt_ids) for group in request.groups for _ in group.seeds]
        self._limits = [
            group.max_new_tokens or request.max_new_tokens for group in request.groups for _ in group.seeds
        ]
        # A sample draws from its own generator, so it does not depend on its neighbours in the batch.
        self._generators = [np.random.default_rng(seed) for group in request.groups for seed in group.seeds]
        self.completions = [Completion([], [], [], True, []) for _ in self._prompts]
        self.unfinished = list(range(len(self._prompts)))
        self._routes_from = [group.routes_from for group in request.groups for _ in group.seeds]
        self._routes: list[list[np.ndarray]] = [[] for _ in self._prompts]  # by sample, in pieces
        self._cache: Any = None
        self._has_attention = "cache_params" not in inspect.signature(model.forward).parameters
        self._cache_version: int | None = None

    def take_over(self, earlier: "Decoding", samples: list[int]) -> None:
        """The first samples here go on from where these `samples` of `earlier` are."""
        for place, sample in enumerate(samples):
            self.completions[place] = earlier.completions[sample]
            self._generators[place] = earlier._generators[sample]
            self._routes[place] = earlier._routes[sample]
            if sample not in earlier.unfinished:
                self.unfinished.remove(place)

    @torch.no_grad()
    def advance(self, version: int, recorder: RouteRecorder | None = None) -> None:
        logits, rows = self._decode() if version == self._cache_version else self._prefill()
        self._cache_version = version
        if recorder and self._request.wants_routes:
            self._add_routes(recorder.latest(max(rows) + 1), rows)
        continuing = []
        tokens, logprobs = self._draw(logits)
        drawn = zip(
            self.unfinished, tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist(), strict=True
        )
        for place, (sample, token, logprob) in enumerate(drawn):
            completion = self.completions[sample]
            if self._request.top_k and self._request.temperature and completion.sampling_masks is not None:
                completion.sampling_masks.append(logprobs[place].isfinite().nonzero()[:, 0].cpu().numpy())
            stops = token in self._stop_ids or self._stop_strings[sample].end(completion.ids, [token])
            completion.ids.append(token)
            completion.logprobs.append(logprob)
            completion.versions.append(version)
            if stops:
                self.completions[sample] = completion._replace(truncated=False)
            elif len(completion.ids) < self._limits[sample]:
                continuing.append(place)
                continue
            if pieces := self._routes[sample]:
                self.completions[sample] = self.completions[sample]._replace(routes=np.concatenate(pieces))
        if 0 < len(continuing) < len(self.unfinished):
            self._keep(continuing)
        self.unfinished = [self.unfinished[place] for place in continuing]

    def _add_routes(self, routes: np.ndarray, rows: list[int]) -> None:
        """Where a cache is computed again, the earlier tokens keep the routes that they were sampled with."""
        for sample, row in zip(self.unfinished, rows, strict=True):
            new = 1 if self._routes[sample] else len(self._prompts[sample]) - self._routes_from[sample]
            self._routes[sample].append(routes[row, -new:].copy())

    def _prefill(self) -> tuple[torch.Tensor, list[int]]:
        """Computes each distinct sequence once, padded on the left, and copies its cache to its samples.

        Like `_decode`, it returns each unfinished sample's logits, and its row in the forward pass.
        """
        distinct: dict[Hashable, tuple[int, int]] = {}  # its row, and a sample that has it
        rows = [
            distinct.setdefault(self._identity(each), (len(distinct), each))[0] for each in self.unfinished
        ]
        samples = [sample for _, sample in distinct.values()]
        sequences = [self._tokens(sample) for sample in samples]
        longest = max(map(len, sequences))
        ids = self._tensor([[0] * (longest - len(tokens)) + tokens for tokens in sequences])
        self._mask = self._tensor([[0] * (longest - len(tokens)) + [1] * len(tokens) for tokens in sequences])
        self._cache = None
        logits = self._begin(ids, samples)
        self._keep(rows)
        return logits[rows], rows

    def _tokens(self, sample: int) -> list[int]:
        return self._prompts[sample] + self.completions[sample].ids

    def _identity(self, sample: int) -> Hashable:
        return tuple(self._tokens(sample))

    def _begin(self, ids: torch.Tensor, samples: list[int]) -> torch.Tensor:
        """`samples` names one sample for each row of `ids`."""
        return self._forward(ids)

    def _decode(self) -> tuple[torch.Tensor, list[int]]:
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        ids = self._tensor([self.completions[sample].ids[-1:] for sample in self.unfinished])
        return self._forward(ids), list(range(len(ids)))

    def _forward(self, ids: torch.Tensor) -> torch.Tensor:
        inputs: dict[str, Any]
        if self._has_attention:
            positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            inputs = {"attention_mask": self._mask, "position_ids": positions, "past_key_values": self._cache}
        else:
            inputs = {"attention_mask": self._mask[:, -ids.shape[1] :], "cache_params": self._cache}
        output = self._model(input_ids=ids, use_cache=True, logits_to_keep=1, **inputs)
        self._cache = output.past_key_values if self._has_attention else output.cache_params
        return output.logits[:, -1].float()

    def _draw(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the tokens [B, 1], and the log-probs [B, V] that they were drawn by."""
        logits[:, self._banned_ids] += BAN
        logprobs = (logits / (self._request.temperature or 1.0)).log_softmax(1)
        if self._request.temperature == 0:
            tokens = logprobs.argmax(1, keepdim=True)
        else:
            if self._request.top_k:
                logprobs = _top_k(logprobs, self._request.top_k)
            if self._request.top_p < 1:
                logprobs = _nucleus(logprobs, self._request.top_p)
            cumulative = logprobs.exp().cumsum(1, dtype=torch.float64)
            draws = cumulative.new_tensor([[self._generators[sample].random()] for sample in self.unfinished])
            tokens = torch.searchsorted(cumulative, draws * cumulative[:, -1:])
        return tokens, logprobs

    def _keep(self, rows: list[int]) -> None:
        self._cache.reorder_cache(self._tensor(rows))  # the one selection that recurrent states follow too
        self._mask = self._mask[rows]

    def _tensor(self, values: list) -> torch.Tensor:
        return torch.tensor(values, device=self._model.device)
