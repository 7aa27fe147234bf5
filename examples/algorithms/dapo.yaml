# DAPO: groups without signal are replaced, and the upper clip is higher.
# These answers need all four tokens, so the penalty on long ones is off.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: "builtin:ages/train", eval: "builtin:ages/test"}
reward: numeric
algorithm: {name: dapo, group_size: 8, refill_tries: 2, overlong_penalty: 0}
steps: 30
prompts_per_step: 4
optimizer: {lr: 1e-5}
rollout: {max_new_tokens: 4}
eval: {every: 5}
