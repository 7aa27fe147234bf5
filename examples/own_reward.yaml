# A weighted sum of your own two reward functions, from own_reward.py. Small enough for a CPU.
#
#   paceline run examples/own_reward.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: "builtin:ages/train", eval: "builtin:ages/test"}
reward:
  - own_reward.py:closeness
  - {name: "own_reward.py:only_a_number", weight: 0.2}
steps: 10
prompts_per_step: 4
optimizer: {lr: 1e-5}
rollout: {max_new_tokens: 4}
