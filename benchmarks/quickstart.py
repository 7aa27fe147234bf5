"""The quickstart's step on the CPU, beside TRL's GRPOTrainer on the same model, rows and reward."""

import json

from benchmarks.measuring import in_own_process, print_setting
from benchmarks.step import means, print_comparison
from benchmarks.workloads import SCRATCH
from paceline.protocol.config.job_file import dump_job, load_job
from paceline.services.cli.main import QUICKSTART

# One micro-batch and float32 are TRL's fastest on a CPU without bfloat16 instructions.
TRL_SETTINGS = {"per_device_train_batch_size": 32, "use_cpu": True, "bf16": False, "pad_to_multiple_of": None}


def main():
    print_setting("trl", "transformers")
    SCRATCH.mkdir(exist_ok=True)
    job = SCRATCH / "quickstart.yaml"
    job.write_text(dump_job(load_job(QUICKSTART, ["steps=9", "device=cpu", "data.eval=[]", "eval={}"])))
    ours = in_own_process("benchmarks.paceline_steps", job)
    trl = in_own_process("benchmarks.trl_steps", job, json.dumps(TRL_SETTINGS))
    print_comparison("Quickstart", means(ours), means(trl))
    print({name: round(seconds, 2) for name, seconds in means(ours).items()})


if __name__ == "__main__":
    main()
