# DPO: the right age is preferred to another person's. The likelihood term keeps it likely.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: "builtin:ages/train-pairs", eval: "builtin:ages/test-pairs"}
algorithm: {name: dpo, beta: 0.1, sft_weight: 0.2}
steps: 30
prompts_per_step: 16
optimizer: {lr: 2e-5}
eval: {every: 5}
