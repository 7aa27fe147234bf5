"""Which chart shows which logged figure. A figure that is not named here gets a chart of its own."""

from collections.abc import Sequence
from typing import NamedTuple

from paceline.services.dashboard.curves import Key


class Place(NamedTuple):
    section: str  # The page lists these, in their order.
    chart: str
    title: str
    unit: str
    series: str
    is_stacked: bool = False


class _Recipe(NamedTuple):
    title: str
    unit: str
    series: dict[str, str]  # names by figure


_OVERVIEW = {
    "reward": _Recipe("Reward", "", {"reward_mean": "total"}),
    "evaluation": _Recipe("Held-out reward", "", {"eval/reward_mean": "reward"}),
    "failures": _Recipe("Failed", "samples", {"failed": "failed"}),
    "truncation": _Recipe("Truncated samples", "share", {"truncated_share": "truncated"}),
    "no_signal": _Recipe("Groups without signal", "share", {"no_signal_share": "no signal"}),
    "length": _Recipe("Completion length", "tokens", {"completion_length": "mean"}),
    "loss": _Recipe("Loss", "", {"loss": "policy"}),
    "eval_loss": _Recipe("Held-out loss", "", {"eval/loss": "loss"}),
    "preference": _Recipe("Preference accuracy", "share", {"accuracy": "accuracy"}),
    "entropy": _Recipe("Entropy", "nats", {"entropy": "entropy"}),
}
_REWARDS = {
    "reward_std": _Recipe("Standard deviation of the reward", "", {"reward_std": "reward_std"}),
    "unscored": _Recipe("Unscored", "samples", {"unscored": "unscored"}),
    "unparsed": _Recipe("No answer found", "samples", {"unparsed": "unparsed"}),
    "implicit": _Recipe("Implicit rewards", "", {"chosen_reward": "chosen", "rejected_reward": "rejected"}),
    "reward_margin": _Recipe("Reward margin", "", {"reward_margin": "margin"}),
}
_TRAINING = {
    "kl": _Recipe("KL", "nats", {"kl": "from the reference", "divergence": "from the teacher"}),
    "logprob_gap": _Recipe("Log-prob gap", "nats", {"logprob_gap": "samples", "probe_gap": "probe"}),
    "grad_norm": _Recipe("Gradient norm", "", {"grad_norm": "policy", "value_grad_norm": "critic"}),
    "clip": _Recipe("Clipped tokens", "share", {"clip_fraction": "policy", "value_clip_fraction": "critic"}),
    "lr": _Recipe("Learning rate", "", {"lr": "lr"}),
    "value_loss": _Recipe("Critic's loss", "", {"value_loss": "critic"}),
    "explained_variance": _Recipe("Explained variance", "", {"explained_variance": "critic"}),
    "staleness": _Recipe("Staleness", "steps", {"staleness": "oldest token"}),
}
_SPEED = {
    "step_seconds": _Recipe("Time per step", "s", {"step_seconds": "step", "trainer_seconds": "trainer"}),
    "throughput": _Recipe("Sampled tokens", "per second", {"tokens_per_second": "sampled"}),
    "train_throughput": _Recipe("Trained tokens", "per second", {"train_tokens_per_second": "trained"}),
    "mfu": _Recipe("MFU", "share", {"mfu": "mfu"}),
    "memory": _Recipe("Peak memory", "GiB", {"peak_memory_gib": "trainer"}),
}
_NAMED = {
    figure: Place(section, chart, recipe.title, recipe.unit, name)
    for section, recipes in {
        "Overview": _OVERVIEW,
        "Rewards": _REWARDS,
        "Training": _TRAINING,
        "Speed and memory": _SPEED,
    }.items()
    for chart, recipe in recipes.items()
    for figure, name in recipe.series.items()
}
_ORDER = {figure: number for number, figure in enumerate(_NAMED)}
# These repeat the evaluation's records, are its settings, or are drawn as a band around another figure.
_UNCHARTED = {
    "eval_reward",
    "eval_loss",
    "eval_accuracy",
    "eval/held_out",
    "eval/samples",
    "eval/temperature",
    "eval/prompts",
}
_ERRORS = {("reward_mean",): "reward_stderr", ("pass_at", "1"): "accuracy_stderr"}


def place_of(key: Key) -> Place | None:
    """The keys of an evaluation's figures start with `eval`."""
    figure = "/".join(key)
    if figure in _NAMED:
        return _NAMED[figure]
    if figure in _UNCHARTED or (key[0] == "eval" and key[-1] in _ERRORS.values()):
        return None
    match key:
        case ("phase_seconds", phase):
            return Place("Speed and memory", "time", "Time by phase", "s", phase, is_stacked=True)
        case ("rewards", name):
            return Place("Rewards", figure, f"Reward: {name}", "", name)
        case ("eval", "pass_at", k):
            return Place("Held-out", "pass_at", "Held-out accuracy", "share", f"pass@{k}")
        case ("eval", "slices", name, *inner):
            chart = "/".join(["eval/slices", *inner])
            return Place("Held-out by slice", chart, _held_out_title(inner), _unit(inner), name)
        case ("eval", *inner):
            return Place("Held-out", figure, _held_out_title(inner), _unit(inner), inner[-1])
    return Place("Other", figure, figure, _unit(key), key[-1])


def rank_of(key: Key) -> int:
    """Within a section, figures that have no recipe come first, in the order of the records."""
    return _ORDER.get("/".join(key), -1)


def standard_error_of(key: Key) -> Key | None:
    for ending, error in _ERRORS.items():
        if key[0] == "eval" and key[-len(ending) :] == ending:
            return (*key[: -len(ending)], error)
    return None


def _held_out_title(key: list[str]) -> str:
    match key:
        case ["pass_at", k]:
            return f"Held-out pass@{k}"
        case ["rewards", name]:
            return f"Held-out reward: {name}"
    return f"Held-out {key[-1].replace('_', ' ')}"


def _unit(key: Sequence[str]) -> str:
    if named := _NAMED.get("/".join(key)):
        return named.unit
    return "share" if key[0] == "pass_at" or key[0].endswith("_share") else ""
