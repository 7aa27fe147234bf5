"""Reading parts of a run's records, held against reading them whole."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.protocol.records import Record
from paceline.services.dashboard.charts import RunCharts
from paceline.services.dashboard.curves import MAX_POINTS
from paceline.services.run.files import last_step, lines_from, records_after
from paceline.services.run.folder import RunFolder


class Note(Record):
    step: int
    text: str


@given(
    st.lists(st.builds(Note, step=st.integers(0, 9), text=st.text(max_size=40))),
    st.sampled_from([b"", b"\n", b'{"step": 9']),
    st.integers(-1, 10),
    st.integers(0, 600),
)
def test_any_part_equals_that_part_of_the_whole(tmp_path_factory, notes, end, step, offset):
    notes, path = sorted(notes, key=lambda note: note.step), tmp_path_factory.getbasetemp() / "notes.jsonl"
    lines = [note.model_dump_json().encode() + b"\n" for note in notes]
    path.write_bytes(b"".join(lines) + end)
    assert list(records_after(path, Note, step)) == [note for note in notes if note.step > step]
    assert last_step(path) == (notes[-1].step if notes else None)
    assert last_step(path, before=step) == max((n.step for n in notes if n.step < step), default=None)
    later = [line for place, line in enumerate(lines) if len(b"".join(lines[:place])) >= offset]
    assert [line.text for line in lines_from(path, offset)] == later


def test_a_long_curve_is_thinned_keeps_its_spike_and_follows_a_rewind(tmp_path):
    def write(values):
        steps = (json.dumps({"step": step, "entropy": value}) + "\n" for step, value in enumerate(values, 1))
        folder.metrics.write_text("".join(steps))
        return charts.read().charts[0].series[0].points

    folder = RunFolder(tmp_path)
    charts, values = RunCharts(folder), [1.0] * 3000 + [9.0] + [1.0] * 3399
    write(values[:1234])
    points = write(values)
    assert MAX_POINTS / 2 < len(points) <= MAX_POINTS
    assert sum(mean for _, mean, _, _ in points) / len(points) == pytest.approx(sum(values) / len(values))
    assert max(high for *_, high in points) == 9
    assert {mean for _, mean, _, _ in write([2.0] * 7000)} == {2}
