# REINFORCE++: one sample per prompt, with returns whitened over the step.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: "builtin:ages/train", eval: "builtin:ages/test"}
reward: numeric
algorithm: {name: reinforce_pp, kl_coef: 0.02}
steps: 30
prompts_per_step: 32
optimizer: {lr: 2e-5}
rollout: {max_new_tokens: 4}
eval: {every: 5}
