# Distillation on the student's own samples, from a teacher of 2.7 times its size.
# The reward is only measured. Without `source`, rows with completions are trained on, as in sft.yaml.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: "builtin:ages/train", eval: "builtin:ages/test"}
reward: numeric
algorithm:
  name: distill
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
  source: student
  divergence: reverse_kl
steps: 30
prompts_per_step: 16
optimizer: {lr: 5e-5}
rollout: {max_new_tokens: 4}
eval: {every: 5}
