"""The trainer's time for a GRPO step in which no group is tied, and one in which every second is."""

from benchmarks.engine.trainer import engine_setup
from benchmarks.measuring import measure, print_setting, print_table
from benchmarks.random_models import prepared_model
from benchmarks.workloads import MATH
from paceline.protocol.config.algorithms import GrpoSpec
from paceline.protocol.config.optimizer import OptimizerSpec
from paceline.protocol.messages import Rendezvous, TrainerSetup, TrainRequest
from paceline.workers.runtime.rendezvous import join_process_group, open_store
from paceline.workers.trainer import Trainer


def step_seconds(trainer, ties):
    batch = MATH.batch()
    if ties:
        batch.tokens.advantage *= batch.per_token(batch.group_of_samples() % 2)

    def step():
        batch.tokens.old_logprob = None
        trainer.train(TrainRequest(step=1, lr=1e-6), batch)

    return measure(step, 3).seconds


def main():
    print_setting("triton", "torchtitan")
    _store, address = open_store("127.0.0.1")
    join_process_group(Rendezvous(address=address, device="cuda", rank=0, ranks=1, timeout=600))
    engine = engine_setup(prepared_model("0.6B", MATH))
    trainer = Trainer(TrainerSetup(engine=engine, algorithm=GrpoSpec(), optimizer=OptimizerSpec()))
    untied, tied = step_seconds(trainer, ties=False), step_seconds(trainer, ties=True)
    print_table(
        ["Untied, s", "Half tied, s", "Ratio"], [[f"{each:.2f}" for each in (untied, tied, tied / untied)]]
    )


if __name__ == "__main__":
    main()
