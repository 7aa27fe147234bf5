"""Secrets among the options of users' code, and among the arguments of an agent's command.

A job names one as `${env:NAME}`, and only that is stored. A secret that a job spells out still works. It is
stored under a name that is made from its place.
"""

import hashlib
import os
import re
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from paceline.protocol.config.rewards import BUILTIN_OPTIONS, RewardSpec
from paceline.protocol.config.rollout import RolloutSpec
from paceline.protocol.credentials import (
    SHORTEST_SECRET,
    embedded_secrets,
    is_secret_option,
    looks_random,
    may_be_secret_option,
    secrets_in_variable,
)
from paceline.protocol.errors import BadInput
from paceline.protocol.redaction import known_secrets, remember_secret

if TYPE_CHECKING:  # Every reward process imports this module, and the whole schema takes 0.3 s.
    from paceline.protocol.config.job import JobSpec

_REFERENCE = re.compile(r"\$\{env:([A-Za-z_][A-Za-z0-9_]*)\}")
_NAMED_ARGUMENT = re.compile(r"([\w-]+)=([^=].*)", re.DOTALL)  # The padding of base64 names nothing.
_MASK = "*" * SHORTEST_SECRET
# A variable such as SORT_KEY may hold a column's name or a path, which an option may hold too.
_CREDENTIAL = re.compile(r"(?![a-z_.]+\d?$|\.?/.*\.\w+$)[\w.~+/=:-]{12,}", re.ASCII)
Section = TypeVar("Section", RewardSpec, RolloutSpec)


class _Option(NamedTuple):
    variable: str  # stands for it in a stored job, such as REWARD_GRADE_API_KEY
    keys: tuple[str, ...]  # lead to it from `options`, or are an argument's place and name
    text: str


def with_secret_values(section: Section) -> Section:
    """Fills in the secrets, as the user's code takes them. Nothing may store the result."""
    title = f"reward '{section.logged_as}'" if isinstance(section, RewardSpec) else "rollout"

    def read(reference: re.Match[str]) -> str:
        if not (value := os.environ.get(reference[1])):
            raise BadInput(f"{title} names the environment variable {reference[1]}, which is not set")
        return value

    remember_secrets_in(section)
    return _changed(section, lambda option: _REFERENCE.sub(read, option.text))


def with_secret_names(job: "JobSpec") -> "JobSpec":
    """Returns the job as it is stored. It runs where the variables of `spelt_out_secrets` are set."""
    return _changed_job(job, lambda each: f"${{env:{each.variable}}}" if _is_spelt_out(each) else each.text)


def without_secrets(job: "JobSpec") -> "JobSpec":
    """Returns the job as a resume compares it. A new key changes nothing that is learnt."""
    return _changed_job(job, _comparable)


def spelt_out_secrets(job: "JobSpec") -> dict[str, str]:
    """Returns each secret under the variable that the stored job names for it."""
    options = [option for reward in job.reward for option in _options(reward)] + _options(job.rollout)
    return {option.variable: option.text for option in options if _is_spelt_out(option)}


def remember_secrets_of(job: "JobSpec") -> None:
    for reward in job.reward:
        remember_secrets_in(reward)
    remember_secrets_in(job.rollout)


def remember_secrets_in(section: Section) -> None:
    for option in _options(section):
        if _is_spelt_out(option):
            remember_secret(option.text)
    for name in named_variables(section):
        remember_secret(os.environ.get(name))


def named_variables(section: Section) -> list[str]:
    """Lists the environment variables that hold the section's secrets."""
    if isinstance(section, RewardSpec) and section.name == "judge":
        return [name for name in [section.options.get("key_variable")] if name]
    return [name for option in _options(section) for name in _REFERENCE.findall(option.text)]


def _is_spelt_out(option: _Option) -> bool:
    _, keys, text = option
    if not text or _REFERENCE.search(text):
        return False
    if is_secret_option(keys, text) or may_be_secret_option(keys, text) or embedded_secrets(text):
        return True
    return any(secret in text and _CREDENTIAL.fullmatch(secret) for secret in known_secrets())


def _comparable(option: _Option) -> str:
    """A certain secret is masked. Other text that is not stored may be a setting, so it leaves a digest."""
    if not _REFERENCE.search(option.text) and not _is_spelt_out(option):
        return option.text

    def read(reference: re.Match[str]) -> str:
        name, value = reference[1], os.environ.get(reference[1]) or _MASK
        if name == option.variable:  # The stored job must compare as the one that spelt it out.
            return value
        return _MASK if value in secrets_in_variable(name, value) or looks_random(value) else value

    text = _REFERENCE.sub(read, option.text)
    if is_secret_option(option.keys, text):
        return _MASK
    for secret in embedded_secrets(text):
        text = text.replace(secret, _MASK)
    return _MASK if text.removeprefix("Bearer ") == _MASK else _digest(text, option.keys)


@cache
def _digest(text: str, keys: tuple[str, ...]) -> str:
    """It is slow and salted, as the text may be a weak password after all."""
    digest = hashlib.scrypt(os.fsencode(text), salt=repr(keys).encode(), n=2**14, r=8, p=1, dklen=6)
    return f"<digest {digest.hex()}>"


def _options(section: Section) -> list[_Option]:
    found = []

    def note(option: _Option) -> str:
        found.append(option)
        return option.text

    _changed(section, note)
    return found


def _changed_job(job: "JobSpec", change: Callable[[_Option], str]) -> "JobSpec":
    rewards = [_changed(reward, change) for reward in job.reward]
    return job.model_copy(update={"reward": rewards, "rollout": _changed(job.rollout, change)})


def _changed(section: Section, change: Callable[[_Option], str]) -> Section:
    owner = f"reward_{section.logged_as}" if isinstance(section, RewardSpec) else "rollout"

    def walk(value: Any, *keys: str) -> Any:
        if isinstance(value, dict):
            return {key: walk(item, *keys, key) for key, item in value.items()}
        if isinstance(value, list):
            return [walk(item, *keys, str(index)) for index, item in enumerate(value)]
        variable = re.sub(r"[^A-Z0-9]", "_", "_".join([owner, *keys]).upper())
        return value if value is None else change(_Option(variable, keys, value))

    def argument(words: list[str], place: int) -> str:
        """A value is named as in `--api-key=VALUE`, `API_KEY=VALUE` or `--api-key VALUE`."""
        word, before = words[place], words[place - 1] if place else ""
        follows_flag = before.startswith("-") and "=" not in before and not word.startswith("-")
        flag = [before.lstrip("-")] if follows_flag else []
        if (named := _NAMED_ARGUMENT.fullmatch(word)) and not is_secret_option(flag, word):
            return f"{named[1]}={walk(named[2], 'command', str(place), named[1].lstrip('-'))}"
        return walk(word, "command", str(place), *flag)

    if isinstance(section, RewardSpec) and section.name in BUILTIN_OPTIONS:
        return section  # The judge has `key_variable`, and no other takes a secret.
    if isinstance(section, RolloutSpec) and (agent := section.agent) and (words := agent.command):
        command = [argument(words, place) for place in range(len(words))]
        return section.model_copy(update={"agent": agent.model_copy(update={"command": command})})
    return section.model_copy(update={"options": walk(section.options)})
