# An agent with its own loop, small enough for a CPU. It needs `pip install openai`.
name: notes
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: words.jsonl, eval: unseen.jsonl}
rollout: {agent: "agent.py:remember", max_turns: 3, max_new_tokens: 32}
algorithm: {name: grpo, group_size: 8}
steps: 10
prompts_per_step: 2
optimizer: {lr: 3e-5}
eval: {every: 5}
