# ORPO: the chosen answers' likelihood, plus a term on the odds ratio.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: "builtin:ages/train-pairs", eval: "builtin:ages/test-pairs"}
algorithm: {name: orpo, beta: 0.1}
steps: 30
prompts_per_step: 16
optimizer: {lr: 2e-5}
eval: {every: 5}
