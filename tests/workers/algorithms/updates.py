"""One update runs through the real trainer, and is compared with what a peer made of the same batch.

Every rank imports this module, so it must import no peer.
"""

from typing import NamedTuple

import pytest
import torch

from paceline.protocol.config.engines import ParallelSpec
from paceline.protocol.config.optimizer import OptimizerSpec
from paceline.protocol.messages import DistillationSetup, EvalResult, TrainerSetup, TrainRequest, TrainResult
from paceline.workers.engine.engine import Engine
from paceline.workers.engine.packing.teacher_files import write_outputs
from paceline.workers.trainer import Trainer
from tests.workers import reference
from tests.workers.algorithms.samples import MAX_NEW_TOKENS, VERSION
from tests.workers.batches import engine_setup, gradients, of_all_stages

# A layout, and a budget: all in one micro-batch, in several, and on two ranks.
SPLITS = [("", 512), ("", 24), ("fsdp=2", 32)]
MODEL_LAYOUTS = ["tensor=2", "context=2", "pipeline=2"]
ONE_RANK = ParallelSpec()
SCALAR = {"scalar_head": True}


class Update(NamedTuple):
    result: TrainResult
    gradients: dict[str, torch.Tensor]  # before clipping
    evaluation: EvalResult


class Expected(NamedTuple):
    loss: float
    gradients: dict[str, torch.Tensor]
    metrics: dict[str, float]

    @classmethod
    def of(cls, model, loss, metrics):
        model.zero_grad()
        loss.backward()
        found = {name: p.grad.clone() for name, p in model.named_parameters() if p.requires_grad}
        return cls(loss.item(), found, {name: torch.as_tensor(x).item() for name, x in metrics.items()})


def trainer_of(folder, spec, settings, layout):
    engine = engine_setup(folder, parallel=layout, **{"token_budget": 32} | settings)
    optimizer = OptimizerSpec(eps=1e-2)  # so that Adam does not blow up rounding
    return Trainer(
        TrainerSetup(engine=engine, algorithm=spec, optimizer=optimizer, max_new_tokens=MAX_NEW_TOKENS)
    )


def update(folder, spec, batch, settings, layout=ONE_RANK):
    return update_with(trainer_of(folder, spec, settings, layout), batch)


def update_with(trainer, batch):
    """The rate is 0, so that the evaluation and any further epoch meet the same weights."""
    seen, step = [], trainer.optimizer.step

    def watched_step(lr):
        seen.append(gradients(trainer.engine))
        return step(lr)

    trainer.optimizer.step = watched_step
    result = trainer.train(TrainRequest(step=VERSION + 1, lr=0), batch.clone())
    return Update(result, seen[0] if seen else {}, trainer.evaluate(batch.clone()))


def train_critic(folder, spec, batch, steps, load, save, layout):
    """Returns each step's result, then the weights and the optimizer's state."""
    critic = trainer_of(folder, spec, SCALAR, layout)
    if load:
        critic.load(load)
    results = [critic.train(TrainRequest(step=step, lr=0.01), batch.clone()) for step in steps]
    if save:
        critic.save(save)
    return results, of_all_stages(critic.engine.parameters) | of_all_stages(critic.optimizer.state())


def distillation_setup(spec, vocabulary, folder=None):
    return DistillationSetup(
        vocabulary=vocabulary, temperature=spec.temperature, top_k=spec.top_k, folder=folder
    )


def score_as_teacher(folder, batch, settings, layout=ONE_RANK):
    """Returns the teacher outputs, which only the first rank has, and under the whole vocabulary the head."""
    teacher = Engine(
        engine_setup(folder, parallel=layout, **{"token_budget": 20} | settings), trainable=False
    )
    outputs, distillation = teacher.score_as_teacher(batch), settings["distillation"]
    if outputs is not None and distillation.folder:
        outputs = write_outputs(outputs, batch, distillation.folder)
    return outputs, None if distillation.top_k else teacher.teacher_head()


def learn(folder, spec, batch, from_teacher, settings, layout=ONE_RANK):
    (teacher_outputs, head), student = from_teacher, trainer_of(folder, spec, settings, layout)
    if head is not None:
        student.engine.learn_from(head)
    return update_with(student, batch.replace(teacher_outputs=teacher_outputs))


def assert_matches(updates, expected, tolerance=1e-4, *, evaluation=True):
    """Compares each rank's loss, gradients and metrics, in training and in evaluation."""

    def near(values):
        return pytest.approx(values, rel=tolerance, abs=tolerance / 10)

    assert abs(expected.loss) > 10 * tolerance
    for result, actual, evaluated in updates:
        assert result.loss == near(expected.loss)
        reference.assert_same_tensors(actual, expected.gradients, tolerance)
        assert result.loss_metrics == near(expected.metrics)
        if evaluation:
            assert evaluated.loss.total / evaluated.loss.weight == near(expected.loss)
            means = {
                name: total / weight for name, (total, weight) in evaluated.loss_metrics.items() if weight
            }
            assert means == near(expected.metrics)
