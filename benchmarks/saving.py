"""How long a checkpoint holds training up, beside a blocking save of the same state to the same disk."""

import shutil
import time
from statistics import median

import torch

from benchmarks.measuring import print_setting, print_table
from benchmarks.memory import random_model
from benchmarks.workloads import SCRATCH
from paceline.protocol.config.algorithms import GrpoSpec
from paceline.protocol.config.optimizer import OptimizerSpec
from paceline.protocol.messages import EngineSetup, ModelSource, Rendezvous, TrainerSetup
from paceline.workers.runtime.rendezvous import join_process_group, open_store
from paceline.workers.trainer import Trainer


def stall(trainer, save):
    folder, started = SCRATCH / "checkpoint", time.perf_counter()
    save(folder)
    seconds = time.perf_counter() - started
    while not trainer.background.is_done():
        time.sleep(0.05)
    shutil.rmtree(folder)
    return seconds


def main():
    print_setting()
    device, precision = ("cuda", "bfloat16") if torch.cuda.is_available() else ("cpu", "float32")
    _store, address = open_store("127.0.0.1")
    join_process_group(Rendezvous(address=address, device=device, rank=0, ranks=1, timeout=600))
    model = ModelSource(name=str(random_model("0.6B")))
    engine = EngineSetup(model=model, device=device, precision=precision, token_budget=4096)
    trainer = Trainer(TrainerSetup(engine=engine, algorithm=GrpoSpec(), optimizer=OptimizerSpec()))
    # In this order, as a blocking save would leave pinned memory behind for the first of these.
    first, *later = (stall(trainer, trainer.begin_save) for _ in range(4))
    blocking = median(stall(trainer, trainer.save) for _ in range(3))
    times = {"Blocking": blocking, "Background, the first": first, "Background, later ones": median(later)}
    rows = [(name, f"{seconds:.2f}", f"{seconds / blocking:.1%}") for name, seconds in times.items()]
    print_table(("Save", "Training waits, s", "Share"), rows)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
