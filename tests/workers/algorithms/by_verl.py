"""verl's losses run on our batches. Each gives the loss and its metrics under our names."""

import torch
from verl.trainer.ppo import core_algos
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_weights
from verl.workers.config import ActorConfig

from tests.workers import reference
from tests.workers.algorithms import plain
from tests.workers.algorithms.samples import MAX_NEW_TOKENS, VERSION, off_policy, off_value, padded
from tests.workers.algorithms.updates import Expected

AGGREGATIONS = {
    "token": "token-mean",
    "sequence": "seq-mean-token-mean",
    "constant": "seq-mean-token-sum-norm",
}


def policy_loss(spec, batch, logprob, entropy):
    tokens, mode = batch.tokens, AGGREGATIONS[spec.aggregation]
    mask, new, old, sampled, anchor, advantage, entropy = (
        padded(batch, values.float())
        for values in (
            tokens.loss_mask,
            logprob,
            tokens.old_logprob,
            tokens.sampler_logprob,
            tokens.reference_logprob,
            tokens.advantage,
            entropy,
        )
    )
    config = ActorConfig(
        strategy="fsdp",
        rollout_n=1,
        use_dynamic_bsz=True,
        clip_ratio_low=spec.clip,
        clip_ratio_high=spec.clip_high or spec.clip,
        clip_ratio_c=spec.dual_clip or 1e9,
        global_batch_info={"loss_scale_factor": MAX_NEW_TOKENS},
    )
    level = "sequence" if spec.sampler_correction == "sequence" else "token"
    weights, _ = compute_rollout_correction_weights(old - sampled, mask, level, spec.importance_cap)
    if spec.sampler_correction == "stale":
        weights = torch.where(padded(batch, tokens.policy_version < VERSION), weights, 1)
    surrogate = core_algos.get_policy_loss_fn(spec.name if spec.name in ("gspo", "cispo") else "vanilla")
    loss, seen = surrogate(old, new, advantage, mask, mode, config, weights)
    kl = core_algos.kl_penalty(new, anchor, spec.kl_estimator)
    others = spec.kl_coef * (spec.kl_in == "loss") * kl - spec.entropy_coef * entropy
    averaged = {"entropy": entropy, "logprob_gap": (old - sampled).abs()} | (
        {"kl": kl} if spec.kl_coef else {}
    )
    metrics = {name: values[mask > 0].mean().item() for name, values in averaged.items()}
    metrics["clip_fraction"] = seen["actor/pg_clipfrac"] + seen["actor/pg_clipfrac_lower"]
    return loss + core_algos.agg_loss(others, mask, mode, loss_scale_factor=MAX_NEW_TOKENS), metrics


def value_loss(spec, batch, value):
    tokens = batch.tokens
    loss, clipped = core_algos.compute_value_loss(
        *(padded(batch, x.float()) for x in (value, tokens.value_target, tokens.old_value, tokens.loss_mask)),
        cliprange_value=spec.value_clip or 1e9,
        loss_agg_mode=AGGREGATIONS[spec.aggregation],
        loss_scale_factor=MAX_NEW_TOKENS,
    )
    return loss, {"value_clip_fraction": clipped.item()}


def policy_update(folder, spec, batch):
    """It also fills in what the loss reads of `batch`."""
    model = reference.load(folder)
    logprob, entropy = reference.scores(model, batch)
    return Expected.of(model, *policy_loss(spec, off_policy(batch, logprob), logprob, entropy))


def critic_update(classifier, spec, batch):
    value = plain.values(classifier, batch)
    return Expected.of(classifier, *value_loss(spec, off_value(batch, value), value))
