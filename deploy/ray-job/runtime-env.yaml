# No `pip` list: every node has Paceline installed, and Ray would build gigabytes again on each.
env_vars:
  HF_HOME: /shared/huggingface  # All nodes share one download of each model.
  RAY_JOB_STOP_WAIT_TIME_S: "600"  # `ray job stop` would kill the job after 3 seconds, before it has saved.
excludes: [runs/, __pycache__/]  # Local runs hold checkpoints, which are too large to upload.
