# PPO: a critic, which starts from the same model, values each token. It trains alone for two steps.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: "builtin:ages/train", eval: "builtin:ages/test"}
reward: numeric
algorithm: {name: ppo, critic_warmup: 2}
critic: {optimizer: {lr: 2e-5}}
steps: 30
prompts_per_step: 32
optimizer: {lr: 2e-5}
rollout: {max_new_tokens: 4}
eval: {every: 5}
