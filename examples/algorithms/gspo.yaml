# GSPO: each sample has one ratio, which is clipped far more tightly than a token's.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: "builtin:ages/train", eval: "builtin:ages/test"}
reward: numeric
algorithm: {name: gspo, group_size: 8}
steps: 30
prompts_per_step: 4
optimizer: {lr: 1e-5}
rollout: {max_new_tokens: 4}
eval: {every: 5}
