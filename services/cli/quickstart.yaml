# Teach a small model to read an age out of a sentence: "Ann is 31, Bob is 54, Tom is 17. Bob's age:"
name: ages
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: "builtin:ages/train", eval: "builtin:ages/test"}
reward: numeric
algorithm: {name: grpo, group_size: 8, kl_coef: 0.02}
steps: 30
prompts_per_step: 4
optimizer: {lr: 2e-5}
rollout: {max_new_tokens: 4}
eval: {every: 15}
checkpoint: {every: 10, keep: 1}
