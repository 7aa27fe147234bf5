"""No setting is accepted and then ignored."""

import ast
from typing import get_args

from paceline.protocol.config.algorithms.base import Algorithm
from paceline.protocol.config.data import SourceSpec, TurnTemplate
from paceline.protocol.config.engines import EngineSpec
from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.rewards import BUILTIN_OPTIONS
from paceline.protocol.config.spec import Spec
from paceline.services.plan.lora import _PEFT_KEYS


def keys_within(kind):
    """Each with the name of the spec that declares it. All algorithms count as one."""
    if isinstance(kind, type) and issubclass(kind, Spec):
        for name, field in kind.model_fields.items():
            declaring = [each for each in kind.__mro__ if name in getattr(each, "model_fields", ())][-1]
            yield name, "Algorithm" if issubclass(kind, Algorithm) else declaring.__name__
            yield from keys_within(field.annotation)
    for inner in get_args(kind):
        yield from keys_within(inner)


KEYS = {key for kind in (JobSpec, *BUILTIN_OPTIONS.values()) for key in keys_within(kind)}
# Where specs share a key's name, the name alone shows nothing. This is how the code reads each.
READ_AS = {
    "columns": {"DataSpec": "self.columns if source", "SourceSpec": "source.columns"},
    "epochs": {"Algorithm": "self.epochs, self.minibatches", "DataSpec": "job.data.epochs"},
    "eval": {"DataSpec": "self.eval if held_out", "JobSpec": "job.eval."},
    "every": {"CheckpointSpec": "job.checkpoint.every", "EvalSpec": "job.eval.every"},
    "lora": {"CriticSpec": "job.critic.lora", "JobSpec": "job.lora"},
    "max_tokens": {"DataSpec": "job.data.max_tokens", "LengthOptions": "options.max_tokens"},
    "model": {"CriticSpec": "job.critic.model", "JobSpec": "job.model", "JudgeOptions": "options.model"},
    "name": {"Algorithm": "LOSSES[spec.name]", "JobSpec": "job.name", "RewardSpec": "reward.name"},
    "optimizer": {"CriticSpec": "job.critic.optimizer", "JobSpec": "job.optimizer"},
    "rollout": {"JobSpec": "job.rollout.", "PoolSpec": "job.pools.rollout"},
    "temperature": {
        "Algorithm": 'include={"temperature"',
        "JudgeOptions": "options.temperature",
        "RolloutSpec": "job.rollout.temperature",
    },
    "template": {"DataSpec": "or self.template", "SourceSpec": "source.template"},
    "tensor": {"ParallelSpec": "parallel.tensor", "RolloutSpec": "job.rollout.tensor"},
    "trainer": {"JobSpec": "job.trainer.", "PoolSpec": "job.pools.trainer"},
    "url": {"CheckpointSpec": "job.checkpoint.url", "JudgeOptions": "options.url"},
    "weight": {"RewardSpec": "spec.weight", "SourceSpec": "source.weight"},
}


def members_within(kind, holder):
    """Each spec's keys and properties, with the key that holds the spec."""
    if isinstance(kind, type) and issubclass(kind, Spec):
        yield from ((holder, name) for name in (*kind.model_fields, *dir(kind)))
        for name, field in kind.model_fields.items():
            yield from members_within(field.annotation, name)
    for inner in get_args(kind):
        yield from members_within(inner, holder)


NICKNAMES = {"job": JobSpec, "source": SourceSpec, "turn": TurnTemplate, "engine": EngineSpec}
MEMBERS = {member for holder, kind in NICKNAMES.items() for member in members_within(kind, holder)}


def attributes_read(nodes, any_spec):
    """Of a spec, going by what it is called: `tensor.dtype` reads no key."""
    attributes = (each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Attribute))
    pairs = ((getattr(e.value, "attr", getattr(e.value, "id", "")).strip("_"), e.attr) for e in attributes)
    return {name for holder, name in pairs if holder in any_spec or (holder, name) in MEMBERS}


def names_with_effect(root):
    """Read by what runs a job, directly or through the spec's properties. A validator's reading is none."""

    def parsed(*packages):
        return [ast.parse(file.read_text()) for each in packages for file in (root / each).rglob("*.py")]

    read = attributes_read(parsed("services", "workers"), {"spec", "options"})
    functions = [n for tree in parsed("protocol") for n in ast.walk(tree) if isinstance(n, ast.FunctionDef)]
    while more := attributes_read((each for each in functions if each.name in read), {"self"}) - read:
        read |= more
    return read


def test_no_key_is_accepted_and_then_never_read(pytestconfig):
    """Keys that are idle only beside others are refused; tests/protocol holds those cases."""
    keys, read = {key for key, _ in KEYS}, names_with_effect(pytestconfig.rootpath)
    assert {"gae_lambda", "rubric", "revision", "fsdp"} <= keys
    assert not keys - read - set(_PEFT_KEYS)  # These are copied by name.
    assert not {"stop", "dtype", "timeout"} - keys & read  # Other objects have these.


def test_each_spec_that_shares_a_keys_name_has_a_reader_of_its_own(pytestconfig):
    shared = {(key, spec) for key, spec in KEYS if sum(key == other for other, _ in KEYS) > 1}
    assert shared == {(key, spec) for key, specs in READ_AS.items() for spec in specs}
    files = [
        file
        for each in ("protocol", "services", "workers")
        for file in (pytestconfig.rootpath / each).rglob("*.py")
    ]
    source = "".join(file.read_text() for file in files)
    assert [code for specs in READ_AS.values() for code in specs.values() if code not in source] == []
