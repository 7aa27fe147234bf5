# An OpenEnv environment, in a virtual environment of its own. In this folder, first run:
#   uv venv venv && uv pip install --python venv openenv==0.10.0
#   venv/bin/uvicorn server:app --port 8100 &
name: openenv
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: prompts.jsonl}
rollout:
  agent: {command: [./venv/bin/python, ./play.py, "http://127.0.0.1:8100"]}
  max_new_tokens: 256
  max_turn_tokens: 16
algorithm: {name: grpo, group_size: 4}
steps: 10
prompts_per_step: 2
optimizer: {lr: 2e-5}
