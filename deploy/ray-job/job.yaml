# Training and sampling on separate nodes, with a reward from this folder. docs/deploy.md submits it.
name: ages
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: "builtin:ages/train"}
reward: reward.py:starts_with_answer
pools: {trainer: trainer, rollout: rollout}
steps: 30
prompts_per_step: 4
optimizer: {lr: 2e-5}
rollout: {max_new_tokens: 4}
