# CPO: preferences without a reference, plus the chosen answers' likelihood.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: "builtin:ages/train-pairs", eval: "builtin:ages/test-pairs"}
algorithm: {name: cpo, beta: 0.1}
steps: 30
prompts_per_step: 16
optimizer: {lr: 2e-5}
eval: {every: 5}
