"""Secrets among the options of reward functions. A job names one as `${env:NAME}`, and only that is stored.

A secret that a job spells out still works. It is stored under a name that is made from its place.
"""

import os
import re
from collections.abc import Callable
from typing import Any

from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.rewards import BUILTIN_OPTIONS, RewardSpec
from paceline.protocol.errors import BadInput
from paceline.protocol.redaction import SHORTEST_SECRET, URL_PASSWORD, known_secrets, remember_secret

Change = Callable[[str, str], str]  # from an option's place, such as GRADE_API_KEY, and its text
_REFERENCE = re.compile(r"\$\{env:([A-Za-z_][A-Za-z0-9_]*)\}")
_MASK = "*" * SHORTEST_SECRET
_PASSWORD_NAME = re.compile(r"PASS(WORD|WD)(_\d+)?$")
_SECRET_NAME = re.compile(
    r"((API|ACCESS|SECRET|PRIVATE)_?KEYS?|(API|ACCESS|AUTH|BEARER)_?TOKENS?|SECRET|AUTHORIZATION)(_\d+)?$"
)
# Names such as `answer_key` and `stop_token` hold no secret, so under these the value decides.
_AMBIGUOUS_NAME = re.compile(r"(KEY|TOKEN|AUTH|CREDENTIAL)S?(_\d+)?$")
_CREDENTIAL = re.compile(r"(?![a-z_.]+\d?$|\.?/.*\.\w+$)[\w.~+/=:-]{12,}", re.ASCII)


def with_secret_values(reward: RewardSpec) -> RewardSpec:
    """Fills in the secrets, as the reward function takes them. Nothing may store the result."""

    def read(reference: re.Match[str]) -> str:
        if not (value := os.environ.get(reference[1])):
            raise BadInput(
                f"reward '{reward.logged_as}': its options name the environment variable {reference[1]}, "
                "which is not set"
            )
        return value

    remember_secrets_in(reward)
    return _changed(reward, lambda _, text: _REFERENCE.sub(read, text))


def with_secret_names(job: JobSpec) -> JobSpec:
    """Returns the job as it is stored. It runs where the variables of `spelt_out_secrets` are set."""
    return _changed_job(job, lambda place, text: f"${{env:{place}}}" if _is_secret(place, text) else text)


def without_secrets(job: JobSpec) -> JobSpec:
    """Masks secrets to compare two jobs: a new key, or a new name for it, changes nothing that is learnt."""
    return _changed_job(job, lambda place, text: _MASK if _is_secret(place, text) else _masked(place, text))


def spelt_out_secrets(job: JobSpec) -> dict[str, str]:
    """Returns each secret under the variable that the stored job names for it."""
    return {place: text for reward in job.reward for place, text in _texts(reward) if _is_secret(place, text)}


def remember_secrets_of(job: JobSpec) -> None:
    for reward in job.reward:
        remember_secrets_in(reward)


def remember_secrets_in(reward: RewardSpec) -> None:
    if reward.name == "judge":
        remember_secret(os.environ.get(reward.options.get("key_variable") or ""))
    for place, text in _texts(reward):
        if _is_secret(place, text):
            remember_secret(text)
        for name in _REFERENCE.findall(text):
            remember_secret(os.environ.get(name))


def _is_secret(place: str, text: str) -> bool:
    if not text or _REFERENCE.search(text):
        return False
    if _PASSWORD_NAME.search(place) or URL_PASSWORD.search(text):
        return True
    if _SECRET_NAME.search(place):
        return len(text) >= SHORTEST_SECRET
    if _AMBIGUOUS_NAME.search(place) and _CREDENTIAL.fullmatch(text):
        return True
    return any(secret in text and _CREDENTIAL.fullmatch(secret) for secret in known_secrets())


def _masked(place: str, text: str) -> str:
    """`Bearer ${env:KEY}` must equal the `Bearer sk-...` that it has replaced."""
    masked = _REFERENCE.sub(_MASK, text)
    return _MASK if masked != text and _is_secret(place, masked) else masked


def _texts(reward: RewardSpec) -> list[tuple[str, str]]:
    found = []

    def note(place: str, text: str) -> str:
        found.append((place, text))
        return text

    _changed(reward, note)
    return found


def _changed_job(job: JobSpec, change: Change) -> JobSpec:
    return job.model_copy(update={"reward": [_changed(reward, change) for reward in job.reward]})


def _changed(reward: RewardSpec, change: Change) -> RewardSpec:
    def walk(value: Any, place: str) -> Any:
        if isinstance(value, dict):
            return {key: walk(item, f"{place}_{key}") for key, item in value.items()}
        if isinstance(value, list):
            return [walk(item, f"{place}_{index}") for index, item in enumerate(value)]
        return value if value is None else change(re.sub(r"[^A-Z0-9]", "_", place.upper()), value)

    if reward.name in BUILTIN_OPTIONS:  # The judge has `key_variable`, and no other takes a secret.
        return reward
    return reward.model_copy(update={"options": walk(reward.options, f"reward_{reward.logged_as}")})
