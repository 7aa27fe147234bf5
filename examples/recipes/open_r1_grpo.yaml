# open-r1's GRPO recipe for Qwen2.5-1.5B-Instruct, on 8 GPUs. It needs `pip install trl` for its first reward.
# Beside what docs/moving.md says, it differs in these ways:
# - The system prompt and the format check are reworded, for the same tags. Your checkout's
#   src/open_r1/rewards.py:format_reward loads as it is.
# - Where a solution cannot be parsed, open-r1's accuracy reward gives 1. TRL's gives None, which leaves the format
#   reward alone to count.
# - open-r1 evaluates the loss on sampled groups. This evaluates the rewards on one greedy sample; see `eval.samples`.
# - In open-r1, seven GPUs train and one generates. Here all eight take turns.
# - open-r1 saves no checkpoint, and pushes the model to the Hub. This saves checkpoints, and exports to a folder.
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
