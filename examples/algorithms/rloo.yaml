# RLOO: each sample is judged against the others of its group, with the KL term in the reward.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: "builtin:ages/train", eval: "builtin:ages/test"}
reward: numeric
algorithm: {name: rloo, group_size: 8, kl_coef: 0.02}
steps: 30
prompts_per_step: 4
optimizer: {lr: 2e-5}
rollout: {max_new_tokens: 4}
eval: {every: 5}
