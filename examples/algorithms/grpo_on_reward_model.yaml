# GRPO on the export of reward_model.yaml, which must run first. At weight 0, `numeric` is only logged.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: "builtin:ages/train", eval: "builtin:ages/test"}
reward: [runs/reward_model/model, {name: numeric, weight: 0}]
algorithm: {name: grpo, group_size: 8, kl_coef: 0.1}
steps: 30
prompts_per_step: 4
optimizer: {lr: 2e-5}
rollout: {max_new_tokens: 4}
eval: {every: 5}
