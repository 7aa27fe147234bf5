"""Steps of TRL's GRPOTrainer on a Paceline job: `python -m benchmarks.trl_steps JOB GRPO_CONFIG_AS_JSON`."""

import functools
import json
import sys
import time
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.measuring import SCRATCH, report
from paceline.protocol.config.job_file import load_job
from paceline.protocol.messages import RewardRequest, Row
from paceline.services.data.rows.turns import as_turns
from paceline.services.plan.data import read_job_rows
from paceline.workers.rewards.calls import Context
from paceline.workers.rewards.function import load_rewards
from paceline.workers.rewards.scorer import group_of
from paceline.workers.runtime.plugins import load_function


class Clock(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_step_begin(self, *_, **__):
        self.steps.append({"started": time.perf_counter(), "sample": 0.0})

    def on_step_end(self, *_, **__):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.steps[-1]["step"] = time.perf_counter() - self.steps[-1].pop("started")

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


def make_trainer(job, settings, clock):
    (function,) = load_rewards(job.reward, Context())

    def reward(prompts, completions, completion_ids, answer, **_):
        clock.steps[-1].setdefault("tokens", sum(map(len, completion_ids)))
        if job.rollout.tools:
            completions = [turns[-1].get("content") or "" for turns in completions]
        return scores_of(function, prompts, completions, completion_ids, answer)

    if settings.get("use_vllm"):
        from trl.generation import vllm_generation

        from paceline.workers.rollout.vllm_engine.engine import GPU_GRAPHS, PREFILL_TOKENS

        plain = vllm_generation.LLM
        tuned = {"compilation_config": GPU_GRAPHS, "max_num_batched_tokens": PREFILL_TOKENS}
        vllm_generation.LLM = functools.wraps(plain)(lambda **given: plain(**given | tuned))
    samples = job.prompts_per_step * job.algorithm.group_size
    config = GRPOConfig(
        output_dir=str(SCRATCH / "trl"),
        max_steps=job.steps,
        num_generations=job.algorithm.group_size,
        gradient_accumulation_steps=samples // settings["per_device_train_batch_size"],
        max_completion_length=job.rollout.max_new_tokens,
        beta=job.algorithm.kl_coef,
        learning_rate=job.optimizer.lr,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        **settings,
    )
    rows = as_dataset(job, read_job_rows(job).train)
    tools = [load_function(reference) for reference in job.rollout.tools] or None
    trainer = GRPOTrainer(job.model, reward, config, train_dataset=rows, callbacks=[clock], tools=tools)
    trainer._tool_call_loop = clock.counting_tokens(trainer._tool_call_loop)
    if config.use_vllm:
        trainer.vllm_generation.generate = clock.as_sampling(trainer.vllm_generation.generate)
    else:
        trainer.model.generate = clock.as_sampling(trainer.model.generate)
    return trainer


def main(job, settings):
    make_trainer(job, settings, clock := Clock()).train()
    report(clock.steps)


if __name__ == "__main__":
    main(load_job(Path(sys.argv[1])), json.loads(sys.argv[2]))
