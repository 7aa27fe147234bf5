# Your own loss and advantage, from own_loss.py.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: "builtin:ages/train", eval: "builtin:ages/test"}
reward: numeric
algorithm: {name: grpo, loss: "own_loss.py:soft_gate", advantage: "own_loss.py:over_median", minibatches: 2}
steps: 30
prompts_per_step: 4
optimizer: {lr: 1e-5}
rollout: {max_new_tokens: 4}
eval: {every: 5}
