# Products that are too large to guess, with a calculator at hand. Meant for a GPU.
name: calculator
model: HuggingFaceTB/SmolLM3-3B
data:
  train: train.csv
  eval: test.csv
  template: "What is {a} times {b}? End with the number."
  chat_options: {enable_thinking: false}
rollout: {tools: ["tools.py:calculator"], max_turns: 3, max_new_tokens: 160}
reward: numeric
lora: {rank: 16}
optimizer: {lr: 2e-5}
