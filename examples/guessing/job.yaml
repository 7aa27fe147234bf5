# A game of several turns, small enough for a CPU. The environment gives the reward.
name: guessing
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: secrets.jsonl}
rollout: {environment: "game.py:Guessing", max_turns: 4, max_new_tokens: 80}
algorithm: {name: grpo, group_size: 8}
steps: 20
prompts_per_step: 2
optimizer: {lr: 2e-5}
