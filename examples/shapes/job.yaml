# Counting circles in pictures. Run `python draw.py` first. On a CPU, each picture takes seconds.
name: shapes
model: HuggingFaceTB/SmolVLM-256M-Instruct
data: {train: drawn/train.jsonl, eval: drawn/test.jsonl}
vision: {max_pixels: 262144, train_tower: false}  # one tile of 512 x 512
# The reply must be the number alone. Under plain `numeric`, the model can drift into never stopping.
reward:
  - {name: regex, options: {pattern: '^ ?(\d+)\.?\Z', compare: numeric}}
algorithm: {name: grpo, group_size: 8}
steps: 60
prompts_per_step: 16
optimizer: {lr: 2e-5}
rollout: {max_new_tokens: 4}
