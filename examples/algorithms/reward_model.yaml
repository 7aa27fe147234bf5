# A reward model. grpo_on_reward_model.yaml trains on its export.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: "builtin:ages/train-pairs", eval: "builtin:ages/test-pairs"}
algorithm: {name: reward_model, center_coef: 0.01}
steps: 60
prompts_per_step: 16
optimizer: {lr: 5e-5}
eval: {every: 5}
