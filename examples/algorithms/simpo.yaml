# SimPO: preferences by mean log-prob, without a reference.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: "builtin:ages/train-pairs", eval: "builtin:ages/test-pairs"}
algorithm: {name: simpo, beta: 2.0, margin: 0.5}
steps: 30
prompts_per_step: 16
optimizer: {lr: 2e-5}
eval: {every: 5}
