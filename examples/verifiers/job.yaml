# A verifiers environment, in a virtual environment of its own. In this folder, first run:
#   uv venv venv && uv pip install --python venv verifiers==0.4.0 renderers==0.1.12
# The rows came from: venv/bin/python play.py env.toml --rows 8 > tasks.jsonl
name: verifiers
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: tasks.jsonl}
rollout:
  agent: {command: [./venv/bin/python, ./play.py, ./env.toml]}
  max_new_tokens: 96
  max_turn_tokens: 16
algorithm: {name: grpo, group_size: 4}
steps: 10
prompts_per_step: 2
optimizer: {lr: 2e-5}
