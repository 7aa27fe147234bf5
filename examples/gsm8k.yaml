# GRPO on GSM8K's maths word problems. Meant for a GPU.
#
# Fetch train.jsonl and test.jsonl from the folder grade_school_math/data of OpenAI's
# https://github.com/openai/grade-school-math, and put them in gsm8k/ beside this file. Then:
#
#   paceline run examples/gsm8k.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: gsm8k/train.jsonl
  eval: gsm8k/test.jsonl
  chat: true
reward: numeric  # Each answer ends in "#### 72".
algorithm: {name: grpo, group_size: 8, kl_coef: 0.02}
steps: 10
prompts_per_step: 16
optimizer: {lr: 3e-6}
rollout: {max_new_tokens: 256}
eval: {prompts: 200}
