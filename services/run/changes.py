"""How a job differs from the one that saved a checkpoint.

Files are compared by their contents, never by their paths, so a run and its inputs may move.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paceline.protocol.config.algorithms import ALGORITHMS
from paceline.protocol.config.optimizer import OptimizerSpec
from paceline.protocol.config.rewards import RewardSpec
from paceline.protocol.config.spec import guessed
from paceline.protocol.records import Change, CheckpointManifest, Effect, PinnedModel
from paceline.services.plan.models import TITLES
from paceline.services.plan.plan import Plan
from paceline.services.plan.user_code import WRITTEN_BY_THE_JOB, source_digest
from paceline.services.run import format_1
from paceline.services.run.manifest import digest_of
from paceline.workers.engine.state.optimizer import learning_rate, warmup_of
from paceline.workers.hf.files import is_loaded

# A section stands for all of its keys. Any other key only decides how the job is run.
_EFFECTS: dict[Effect, tuple[str, ...]] = {
    "objective": (
        *("algorithm", "reward", "scoring.on_failure", "data.chat_options"),
        *("rollout.tools", "rollout.environment", "rollout.agent", "rollout.options", "rollout.stop"),
    ),
    "evaluation": (
        *("eval.samples", "eval.temperature", "eval.top_p", "eval.max_new_tokens"),
        *("eval.by", "eval.right", "eval.threshold"),
    ),
    "training": (
        "seed",  # Only a fork may change it.
        *("optimizer", "critic.optimizer", "lora", "critic.lora", "prompts_per_step", "eval", "vision"),
        *("rollout.max_new_tokens", "rollout.max_staleness", "rollout.temperature", "rollout.max_turns"),
        *("rollout.top_k", "rollout.top_p", "rollout.routing_replay"),
        *(
            "rollout.max_turn_tokens",
            "rollout.max_observation_tokens",
            "rollout.call_seconds",
            "rollout.episode_seconds",
        ),
    ),
}
_KNOWN_BY_CONTENT = (
    *("output", "model", "chat_template", "algorithm.teacher", "critic.model", "lora.adapter"),
    *("critic.lora.adapter", "data.train", "data.eval", "data.columns", "data.template"),
    *("model_revision", "model_overrides", "data.system"),
)
_FUNCTIONS = ("algorithm.loss", "algorithm.advantage", "rollout.environment", "rollout.agent.function")
_SUMMARIES = {
    "reward.options": "other options of the reward",
    "rollout.options": "other rollout.options",
    "rollout.agent": "another agent",
}
_JUDGE_ACCESS = ("url", "key_variable", "retries", "wait_seconds")


def is_of_model(saved: CheckpointManifest, plan: Plan) -> bool:
    """Tells whether the checkpoint's tensors belong on this plan's model and adapter."""
    policy = plan.model_of("trainer")
    return not differs(format_1.policy_of(saved, policy), policy.pinned())


def conflicts(saved: CheckpointManifest, now: CheckpointManifest, plan: Plan) -> list[str]:
    """Lists the differences that rule out a resume, even with --apply-changes."""
    before, algorithm = saved.job["algorithm"], plan.job.algorithm
    old = ALGORITHMS[before["name"]].model_construct(**before)
    if len({(each.row_kind, each.trains_scalar_head, each.name == "ppo") for each in (old, algorithm)}) > 1:
        other = "another algorithm.source" if algorithm.name == old.name else algorithm.name
        return [f"the algorithm {old.name}, which {other} cannot go on from (name its export as 'model')"]
    trained_vision_encoder = saved.job["vision"]["train_tower"] is not False
    was_shuffled = saved.job["data"].get("shuffle", True)
    found = {
        "another model, by its config or weights": now.model_fingerprint not in (saved.model_fingerprint, ""),
        "another critic.model or critic.lora": "critic" in now.others
        and differs(saved.others.get("critic"), now.others["critic"]),
        "other 'lora' settings or another starting adapter": saved.adapter_fingerprint
        != now.adapter_fingerprint,
        "another vision.train_tower": plan.multimodal
        and not plan.lora
        and trained_vision_encoder != plan.trains_vision_encoder,
        f"{saved.rows or 0:,} rows in data.train, not {now.rows:,}": saved.rows not in (now.rows, None),
        "other model_overrides": guessed(saved.job.get("model_overrides", {})) != now.model.overrides,
        f"data.shuffle: {json.dumps(was_shuffled)}": was_shuffled != plan.job.data.shuffle,
        f"seed: {saved.seed}": saved.seed != now.seed,
        f"{saved.step} steps done, more than steps: {plan.steps}": saved.step > plan.steps,
    }
    return [text for text, is_found in found.items() if is_found]


def changes_since(saved: CheckpointManifest, now: CheckpointManifest, plan: Plan) -> list[Change]:
    step = saved.step + 1
    return [
        *_changed_settings(saved, now, plan),
        *(
            Change(step=step, effect=effect, message=message, fingerprint=fingerprint)
            for effect, message, fingerprint in _changed_contents(saved, now, plan)
        ),
        *(Change(step=step, effect="objective", message=message) for message in _rising_rates(saved, plan)),
    ]


def _changed_settings(saved: CheckpointManifest, now: CheckpointManifest, plan: Plan) -> Iterator[Change]:
    old, new = _comparable(saved.job), _comparable(now.job)
    derived = set[str]()
    if old["prompts_per_step"] != new["prompts_per_step"]:  # Unless they are set, these follow it.
        derived = {
            f"algorithm.{key}" for key in {"epochs", "minibatches"} - plan.job.algorithm.model_fields_set
        }
    for key, value in new.items():
        if key not in old or value == old[key]:  # A key may have come with another algorithm.
            continue
        effects = (effect for effect, keys in _EFFECTS.items() if _is_within(key, keys))
        yield Change(
            step=saved.step + 1,
            effect="training" if key in derived else next(effects, "operation"),
            message=f"{key}: {value} (it was {old[key]})",
            summary=_SUMMARIES.get(key),
        )


def _comparable(settings: dict[str, Any]) -> dict[str, Any]:
    """Flattens the settings to dotted keys, and names users' files without their folders."""
    flat = {key: value for key, value in _flattened(settings) if not _is_within(key, _KNOWN_BY_CONTENT)}
    flat |= {key: Path(flat[key]).name for key in _FUNCTIONS if flat.get(key)}
    flat["rollout.tools"] = [Path(tool).name for tool in flat["rollout.tools"]]
    function, command = flat.pop("rollout.agent.function", None), flat.pop("rollout.agent.command", None)
    words = [Path(word).name if word.startswith("/") else word for word in command or ()]
    flat["rollout.agent"] = function or " ".join(words) or None
    flat.setdefault("rollout.options", {})
    names, options, access = [], [], []
    for reward in _rewards(settings):
        names.append(f"{'a reward model' if reward.is_model else Path(reward.name).name} x {reward.weight:g}")
        apart = _JUDGE_ACCESS if reward.name == "judge" else ()
        if own := {key: value for key, value in reward.options.items() if key not in apart}:
            options.append((Path(reward.name).name, own))
        access += [f"{key} {value}" for key, value in reward.options.items() if key in apart]
    return flat | {
        "reward": ", ".join(names) or "none",
        "reward.options": options,
        "the rewards' labels": [reward.label for reward in _rewards(settings) if reward.label],
        "the judge's access": sorted(access),
    }


def _rewards(settings: dict[str, Any]) -> list[RewardSpec]:
    """They are sorted, as their order does not change their sum."""
    rewards = [RewardSpec.model_construct(**part) for part in settings["reward"]]
    rewards = [each.with_functions(_without_folder) if each.functions_by_source else each for each in rewards]
    return sorted(rewards, key=_identity)


def _without_folder(function: str) -> str:
    return Path(function).name


def _identity(reward: RewardSpec) -> tuple[str, float, str]:
    name = "" if reward.is_model else Path(reward.name).name
    return name, reward.weight, json.dumps(reward.options, sort_keys=True)


def _files_by_use(manifest: CheckpointManifest) -> dict[object, dict[str, str]]:
    """Maps each use of a user's function to the digests of the files behind it, by path."""
    flat = dict(_flattened(manifest.job))
    uses: list[tuple[object, str]] = [(_identity(reward), reward.name) for reward in _rewards(manifest.job)]
    uses += [((key, Path(flat[key]).name), flat[key]) for key in _FUNCTIONS if flat.get(key)]
    files: dict[object, dict[str, str]] = {}
    for use, name in uses:
        if (path := name.rpartition(":")[0]) in manifest.code:
            files.setdefault(use, {})[path] = manifest.code[path]
    return files


def _flattened(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict) and prefix + name not in ("data.chat_options", "rollout.options"):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _is_within(key: str, sections: tuple[str, ...]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def _changed_contents(
    saved: CheckpointManifest, now: CheckpointManifest, plan: Plan
) -> Iterator[tuple[Effect, str, str]]:
    """Yields each change's effect and message, with a fingerprint of the new contents."""
    if now.data_fingerprint != saved.data_fingerprint:
        what = "prompts" if plan.job.algorithm.is_online else "rows"
        weights = ", or other weights of its sources" if plan.train.mixture else ""
        yield "objective", f"other {what} in data.train{weights}", now.data_fingerprint
    if now.answers_fingerprint != saved.answers_fingerprint:
        yield "objective", "other answers or columns in data.train", now.answers_fingerprint
    if saved.media_fingerprint not in ("", now.media_fingerprint):
        yield "objective", "other images or videos in data.train", now.media_fingerprint
    if now.template_fingerprint != saved.template_fingerprint:
        yield "objective", "another chat_template", now.template_fingerprint or ""
    if now.held_out_fingerprint != saved.held_out_fingerprint:
        message = "other held-out rows in data.eval, so earlier held-out figures do not compare"
        yield "evaluation", message, now.held_out_fingerprint
    if code := _changed_code(saved, now, plan):
        names = ", ".join(sorted({Path(path).name for path in code}))
        yield "objective", f"other code in {names}", digest_of(sorted(code.values()))
    models = {"model": (saved.policy, now.policy)}
    models |= {
        TITLES[role]: (saved.others[role], new) for role, new in now.others.items() if role in saved.others
    }
    for title, (old, new) in models.items():
        if differs(old, new):
            yield "objective", f"another {title}, by its config or weights", new.fingerprint
        elif files := changed_files(old, new):
            yield "objective", f"changes to the {title}'s {', '.join(files)}", digest_of(files)


def _changed_code(saved: CheckpointManifest, now: CheckpointManifest, plan: Plan) -> dict[str, str]:
    """Returns the digests of the files whose text the checkpoint's job did not run."""

    def versions(code: dict[str, str]) -> set[tuple[str, str]]:
        return {(Path(path).name, digest) for path, digest in code.items()}

    old, new = versions(saved.code), versions(now.code)
    changed = {
        str(path): now.code[str(path)]
        for path in plan.code.sources
        if (path.name, now.code[str(path)]) not in old
    }
    before = _files_by_use(saved)
    for use, files in _files_by_use(now).items():  # Two files of one name may have changed places.
        if use in before and set(before[use].values()) != set(files.values()):
            changed |= files
    if not (saved.code and now.code):
        return changed
    # Data files and modules with computed names are not in `sources`. They move with the job's first file.
    old_home, new_home = (Path(next(iter(each.code))).parent for each in (saved, now))
    for name, digest in saved.code.items():
        if ((path := Path(name)).name, digest) not in new:
            path = new_home / path.relative_to(old_home) if path.is_relative_to(old_home) else path
            if path.is_file() and (found := source_digest(path.read_bytes())) != digest:
                changed[str(path)] = found
    outputs = {name for name, digest in old if digest == WRITTEN_BY_THE_JOB}
    return {path: digest for path, digest in changed.items() if Path(path).name not in outputs}


def differs(saved: PinnedModel | None, now: PinnedModel) -> bool:
    """A plan without weights has no fingerprint."""
    if saved is None or saved.adapter_fingerprint != now.adapter_fingerprint:
        return True
    return now.fingerprint not in (saved.fingerprint, "")


def changed_files(saved: PinnedModel, now: PinnedModel) -> dict[str, str]:
    """Compares the files that hold the tokenizer, the chat template and the stop tokens."""
    if not (saved.source.files and now.source.files):
        return {}
    old, new = (
        {name: file.digest for name, file in each.source.files.items() if not is_loaded(name)}
        for each in (saved, now)
    )
    return {name: new.get(name, "") for name in sorted(old | new) if old.get(name) != new.get(name)}


def _rising_rates(saved: CheckpointManifest, plan: Plan) -> Iterator[str]:
    """More steps stretch a schedule and may raise the rate. A higher `lr` or new `schedule` asks for that."""
    job, critic_warmup = plan.job, saved.job["algorithm"].get("critic_warmup", 0)
    optimizers = [("learning rate", saved.job["optimizer"], job.optimizer, critic_warmup, plan.critic_warmup)]
    if job.has_critic:
        optimizers.append(
            ("critic's learning rate", saved.job["critic"]["optimizer"], job.critic.optimizer, 0, 0)
        )
    for title, settings, new, old_start, new_start in optimizers:
        old, done, steps = OptimizerSpec(**settings), saved.step - old_start, saved.steps - old_start
        is_decaying = old.schedule != "constant" and done > warmup_of(old, max(steps, 0))
        if not is_decaying or new.lr > old.lr or new.schedule != old.schedule or saved.step == plan.steps:
            continue
        reached, new_steps = learning_rate(old, done, steps), plan.steps - new_start
        highest = learning_rate(new, max(saved.step + 1 - new_start, warmup_of(new, new_steps), 1), new_steps)
        if plan.steps > saved.steps and highest > reached:
            yield (
                f"a {title} that rises again, from {reached:.3g} to {highest:.3g}, "
                f"as its {new.schedule} schedule now spans {plan.steps} steps and not {saved.steps}"
            )
