# Supervised fine-tuning, with the loss on the completions.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: "builtin:ages/train-completions", eval: "builtin:ages/test-completions"}
algorithm: sft
steps: 30
prompts_per_step: 16
optimizer: {lr: 2e-5}
eval: {every: 5}
