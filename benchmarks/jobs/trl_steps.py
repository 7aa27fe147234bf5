"""A Paceline job's steps on TRL's trainer for the same algorithm."""

import functools
import gc
import time

import torch
import trl
from datasets import Dataset, Image
from transformers import AutoConfig, AutoTokenizer, TrainerCallback
from transformers.integrations.liger import apply_liger_kernel

from benchmarks.measuring import SCRATCH
from paceline.protocol.messages import RewardRequest, Row
from paceline.services.data.rows.turns import as_turns
from paceline.services.plan.data import read_job_rows
from paceline.workers.rewards.calls import Context
from paceline.workers.rewards.function import load_rewards
from paceline.workers.rewards.scorer import group_of
from paceline.workers.runtime.plugins import load_function

_OFFLINE = {"sft": "SFT", "dpo": "DPO", "kto": "KTO", "reward_model": "Reward"}


class Clock(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_step_begin(self, *_, **__):
        self.steps.append({"started": time.perf_counter(), "sample": 0.0})

    def on_step_end(self, *_, **__):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.steps[-1]["step"] = time.perf_counter() - self.steps[-1].pop("started")
        self.steps[-1]["ended"] = time.time()

    def as_sampling(self, generate):
        def timed(*args, **kwargs):
            started = time.perf_counter()
            result = generate(*args, **kwargs)
            self.steps[-1]["sample"] += time.perf_counter() - started
            return result

        return timed

    def counting_tokens(self, tool_loop):
        """Tools' results are among a completion's ids, but were not sampled."""

        def counted(*args):
            masks, *_, calls, _failures, _images = result = tool_loop(*args)
            self.steps[-1] |= {"tokens": sum(map(sum, masks)), "tool_calls": calls / len(masks)}
            return result

        return counted


def scores_of(function, prompts, completions, completion_ids, answers):
    """The job's reward function is called in this process, as TRL calls its own."""
    requests = (
        RewardRequest(
            row=Row(prompt=prompt, answer=answer), completions=[text], completion_ids=[ids], truncated=[False]
        )
        for prompt, text, ids, answer in zip(prompts, completions, completion_ids, answers, strict=True)
    )
    return [function.call(group_of(request))[0].value for request in requests]


def as_dataset(job, rows):
    tokenizer = AutoTokenizer.from_pretrained(job.model, mistral_format=False)

    def text(prompt):
        turns = [{"role": "user", "content": prompt}]
        return tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)

    render = text if job.data.chat else str
    if job.rollout.tools:
        render = as_turns
    return Dataset.from_list([{"prompt": render(row.prompt), "answer": row.answer} for _, row in rows])


def _rows_as_written(job):
    return Dataset.from_json(job.data.train[0], cache_dir=str(SCRATCH / "datasets"))


def _common_settings(job):
    return {
        "output_dir": str(SCRATCH / "trl"),
        "max_steps": job.steps,
        "learning_rate": job.optimizer.lr,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
    }


def _peft_config(job):
    """Paceline's defaults."""
    if job.lora is None:
        return None
    from peft import LoraConfig

    rank = job.lora.rank or 16
    return LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")


def grpo_trainer(job, settings, clock, *, has_images=False):
    (function,) = load_rewards(job.reward, Context())

    def reward(prompts, completions, completion_ids, answer, **_):
        clock.steps[-1].setdefault("tokens", sum(map(len, completion_ids)))
        if job.rollout.tools or has_images:
            completions = [turns[-1].get("content") or "" for turns in completions]
        if has_images:  # TRL has put the images themselves into the turns.
            prompts = [turns[0]["content"][-1]["text"] for turns in prompts]
        return scores_of(function, prompts, completions, completion_ids, answer)

    if settings.get("use_vllm"):
        from trl.generation import vllm_generation

        from paceline.workers.rollout.vllm_engine.engine import GPU_GRAPHS, PREFILL_TOKENS

        plain = vllm_generation.LLM
        tuned = {"compilation_config": GPU_GRAPHS, "max_num_batched_tokens": PREFILL_TOKENS}
        if "gemma" in AutoConfig.from_pretrained(job.model).model_type:
            del tuned["compilation_config"]  # Without vLLM's compiler, each of its norms is many kernels.
        vllm_generation.LLM = functools.wraps(plain)(lambda **given: plain(**given | tuned))
    samples = job.prompts_per_step * job.algorithm.group_size
    config = trl.GRPOConfig(
        num_generations=job.algorithm.group_size,
        gradient_accumulation_steps=samples // settings["per_device_train_batch_size"],
        max_completion_length=job.rollout.max_new_tokens,
        beta=job.algorithm.kl_coef,
        router_aux_loss_coef=0.0,  # Paceline computes no load-balancing loss.
        **_common_settings(job) | settings,
    )
    if has_images:
        rows = _rows_as_written(job).cast_column("image", Image())
    else:
        rows = as_dataset(job, read_job_rows(job).train)
    trainer = trl.GRPOTrainer(
        job.model,
        reward,
        config,
        train_dataset=rows,
        callbacks=[clock],
        peft_config=_peft_config(job),
        tools=[load_function(reference) for reference in job.rollout.tools] or None,
    )
    trainer._tool_call_loop = clock.counting_tokens(trainer._tool_call_loop)
    if config.use_vllm:
        trainer.vllm_generation.generate = clock.as_sampling(trainer.vllm_generation.generate)
    else:
        trainer.model.generate = clock.as_sampling(trainer.model.generate)
    return trainer


def _offline_trainer(job, settings, clock):
    """Each step takes all rows. They are sorted by length, which leaves TRL next to no padding."""
    rows = sorted(_rows_as_written(job), key=_longest_answer)
    given = {"callbacks": [clock], "peft_config": _peft_config(job)}
    settings = _common_settings(job) | settings
    settings |= {
        "gradient_accumulation_steps": len(rows) // settings["per_device_train_batch_size"],
        "train_sampling_strategy": "sequential",
        "max_length": 10**6,
    }
    if not job.teacher:
        name = _OFFLINE[job.algorithm.name]
        config, trainer = getattr(trl, f"{name}Config")(**settings), getattr(trl, f"{name}Trainer")
        return trainer(job.model, args=config, train_dataset=Dataset.from_list(rows), **given)
    # TRL's DistillationTrainer trains only on the student's own samples.
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    tokenizer = AutoTokenizer.from_pretrained(job.model)
    forward_kl = {"lmbda": 0.0, "beta": 0.0, "temperature": 1.0}
    config = GKDConfig(teacher_model_init_kwargs=dict(settings["model_init_kwargs"]), **forward_kl | settings)
    given["train_dataset"] = Dataset.from_list([_tokenized(row, tokenizer) for row in rows])
    return GKDTrainer(job.model, job.teacher, config, processing_class=tokenizer, **given)


def _longest_answer(row):
    return max(len(row.get(column, "").split()) for column in ("completion", "chosen", "rejected"))


def _tokenized(row, tokenizer):
    prompt, completion = tokenizer([row["prompt"], row["completion"] + tokenizer.eos_token])["input_ids"]
    mask = [0] * len(prompt) + [1] * len(completion)
    return {"prompt": row["prompt"], "input_ids": prompt + completion, "completion_mask": mask}


def _at_its_fastest(trainer):
    """TRL itself keeps adapters in float32, and gives Liger's layers only to the model that it trains."""
    for parameter in trainer.model.parameters():
        parameter.data = parameter.data.to(trainer.model.dtype)
    for name in ("ref_model", "teacher_model"):
        if trainer.args.use_liger_kernel and (frozen := getattr(trainer, name, None)):
            apply_liger_kernel(frozen, trainer.args.liger_kernel_config)
    return trainer


def timed(job, settings, has_images=False):
    """Returns each step's figures. Without vLLM, the process can then take another job."""
    clock = Clock()
    if job.algorithm.is_online:
        _at_its_fastest(grpo_trainer(job, settings, clock, has_images=has_images)).train()
    else:
        _at_its_fastest(_offline_trainer(job, settings, clock)).train()
    gc.collect()
    torch.cuda.empty_cache()
    return clock.steps
