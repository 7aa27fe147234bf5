# verl's DAPO recipe for Qwen2.5-32B, on 128 GPUs. Beside what docs/moving.md says, it differs in these ways:
# - verl compares normalized text after `Answer:`, in the last 300 characters. `math` compares values, anywhere in the
#   answer. For the very same scores, name verl's math_dapo.py as the reward, with weight 1.
# - verl generates 1,536 prompts at a time, and fails if ten such batches do not fill a step. This generates 512 at a
#   time, up to the same total, and then trains on the groups that it has.
# - verl ends after one pass over the rows, those that were filtered included. `data.epochs` sets the steps as if none
#   were filtered, so this job may take rows again. Set `steps` to end sooner.
# - verl decays all parameters and keeps every checkpoint. This decays only matrices, and keeps `checkpoint.keep`.
model: Qwen/Qwen2.5-32B
data:
  train: dapo-math-17k.parquet   # verl's own files, as they are
  eval: aime-2024.parquet
  epochs: 1
  max_prompt_tokens: 2048
  overlong: drop
# verl scores an answer 1 or -1. Twice 1 or 0 gives the same advantages beside the length penalty.
reward: {name: by_source, weight: 2}
prompts_per_step: 512
algorithm:
  name: dapo
  group_size: 16
  minibatches: 16
  clip: 0.2
  clip_high: 0.28
  dual_clip: 10
  refill_tries: 29
  overlong_penalty: 1
  overlong_tokens: 4096
optimizer: {lr: 1e-6, warmup_steps: 10, weight_decay: 0.1}
rollout:
  max_new_tokens: 20480
  tensor: 4
  replicas: 32
  vllm: {max_num_batched_tokens: 22528}
trainer: {parallel: {fsdp: 16, context: 8}}
placement: colocated
eval: {every: 5, temperature: 1, top_p: 0.7}
checkpoint: {every: 5}
