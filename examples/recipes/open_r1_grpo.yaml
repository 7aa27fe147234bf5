# open-r1's GRPO recipe for Qwen2.5-1.5B-Instruct, on 8 GPUs. It needs `pip install trl` for its first reward.
# docs/moving.md lists what differs from the original.
model: Qwen/Qwen2.5-1.5B-Instruct
model_revision: main
data:
  train: AI-MO/NuminaMath-TIR
  eval: AI-MO/NuminaMath-TIR   # its test split
  columns: {prompt: problem}
  system: >-
    Work the problem out between <think> and </think>.
    Then give only the result, in \boxed{}, between <answer> and </answer>.
  epochs: 1
  max_prompt_tokens: 512
  overlong: drop
reward:
  - trl.rewards:accuracy_reward
  - {name: regex, label: format, options: {pattern: '(?s)\A<think>.*</think>\s*<answer>.*</answer>\Z'}}
prompts_per_step: 256   # 7 GPUs x 16 samples x 16 accumulated batches, in groups of 7
algorithm: {name: grpo, group_size: 7, kl_coef: 0.04, aggregation: sequence}
optimizer: {lr: 2e-5, schedule: cosine, warmup_ratio: 0.1}
rollout: {max_new_tokens: 1024, temperature: 0.9, replicas: 8}
trainer: {parallel: {fsdp: 8}}
reference: {parallel: {fsdp: 8}}
eval: {every: 100}
seed: 42
