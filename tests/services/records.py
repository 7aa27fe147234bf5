"""Records of an ordinary step, for tests that change a field or two."""

from paceline.protocol.records import SampleRecord, StepMetrics


def metrics(step=1, **changes):
    required = [name for name, field in StepMetrics.model_fields.items() if field.is_required()]
    ordinary = {"step": step, "skipped": None, "logprob_gap": 0, "rewards": {}, "phase_seconds": {}}
    return StepMetrics(**dict.fromkeys(required, 0) | ordinary | changes)


def sample(step=1, **changes):
    required = [name for name, field in SampleRecord.model_fields.items() if field.is_required()]
    ordinary = {"step": step, "prompt": "2+2=", "completion": "4", "answer": "4"}
    return SampleRecord(**dict.fromkeys(required, 0) | ordinary | changes)
