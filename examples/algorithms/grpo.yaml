# GRPO: each sample is judged against the mean and deviation of its group.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: "builtin:ages/train", eval: "builtin:ages/test"}
reward: numeric
algorithm: {name: grpo, group_size: 8, kl_coef: 0.02}
steps: 30
prompts_per_step: 4
optimizer: {lr: 2e-5}
rollout: {max_new_tokens: 4}
eval: {every: 5}
