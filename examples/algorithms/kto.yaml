# KTO: single answers, each labelled true or false.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: "builtin:ages/train-labelled", eval: "builtin:ages/test-labelled"}
algorithm: {name: kto, beta: 0.1}
steps: 30
prompts_per_step: 16
optimizer: {lr: 2e-5}
eval: {every: 5}
