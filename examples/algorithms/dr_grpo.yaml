# Dr. GRPO: GRPO without the division by a group's deviation or by the number of tokens.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: "builtin:ages/train", eval: "builtin:ages/test"}
reward: numeric
algorithm: {name: dr_grpo, group_size: 8}
steps: 30
prompts_per_step: 4
optimizer: {lr: 2e-5}
rollout: {max_new_tokens: 4}
eval: {every: 5}
