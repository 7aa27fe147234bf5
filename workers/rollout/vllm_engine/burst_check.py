"""Comparing bursts with vLLM's ordinary step. Each function says how they disagree, or returns None."""

from collections.abc import Sequence

import numpy as np

from paceline.protocol.batch import Completion
from paceline.protocol.config.engines import Precision
from paceline.workers.sync.verification import mean_gap, trimmed_gap

# The largest mean difference of log-probs at which bursts are used.
BURST_TOLERANCE: dict[Precision, float] = {"float32": 1e-3, "bfloat16": 0.1}
# Both draw with the same noise, so samples diverge only where rounding decides between two tokens.
_MOST_DIVERGENCES = 0.25  # of the tokens compared
_MOST_OTHER_EXPERTS = 0.4  # Rounding changes a few in a hundred. Another token's routes differ in most.


def logprob_disagreement(
    in_bursts: Sequence[float], ordinary: Sequence[float], tolerance: float, *, trims: bool = False
) -> str | None:
    gap = (trimmed_gap if trims else mean_gap)(in_bursts, ordinary)
    if gap <= tolerance:
        return None
    return f"log-probs in bursts differ from those of vLLM's ordinary step by {gap:.3g} (at most {tolerance})"


def route_disagreement(decoded: np.ndarray, prefilled: np.ndarray) -> str | None:
    """Compares the routes [tokens, layers, K] of the same tokens. A repeated expert counts once."""
    ours = np.sort(decoded)
    is_shared = (ours[..., None] == prefilled[..., None, :]).any(-1) & (np.diff(ours, prepend=-1) > 0)
    if (others := int((~is_shared).sum())) <= _MOST_OTHER_EXPERTS * ours.size:
        return None
    return f"vLLM names other experts when it decodes than when it prefills, {others} of {ours.size}"


def sample_disagreement(
    in_bursts: Sequence[Completion], ordinary: Sequence[Completion], tolerance: float
) -> str | None:
    """Compares samples of equal seeds until their tokens differ. The first token is the prefill's."""
    pairs, divergences = [], 0
    for ours, theirs in zip(in_bursts, ordinary, strict=True):
        for index, (our_token, their_token) in enumerate(zip(ours.ids, theirs.ids, strict=False)):
            if our_token != their_token:
                divergences += 1
                break
            if index:
                pairs.append((ours.logprobs[index], theirs.logprobs[index]))
    if divergences > _MOST_DIVERGENCES * (len(pairs) + divergences):
        return (
            f"bursts drew other tokens than vLLM's ordinary step, {divergences} of {len(pairs) + divergences}"
        )
    if not pairs:  # Every sample ended with its first token.
        return None
    return logprob_disagreement([pair[0] for pair in pairs], [pair[1] for pair in pairs], tolerance)
