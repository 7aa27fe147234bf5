"""Charts, the figures above them and the report, on records whose right picture is known."""

import re

import pytest
from playwright.sync_api import expect

from paceline.protocol.errors import BadInput
from paceline.protocol.records import EvalFigures, StepMetrics
from paceline.services.dashboard.charts import RunCharts
from paceline.services.dashboard.curves import MAX_POINTS
from paceline.services.dashboard.report import write_report
from paceline.services.run.folder import RunFolder
from tests.services.api.dashboard.pages import button, chart, line_height, plot, point_at
from tests.services.api.dashboard.stored_runs import sample, warning, write_lines


def test_gaps_smoothing_a_log_scale_and_zoom(visit, stored):
    first = {"step": 1, "reward_mean": 1, "entropy": 2.5, "truncated_share": 0}
    folder = stored.add(metrics=[first], samples=[sample(1001, 0, "42", 1)])
    page = visit(stored.address(folder))
    expect(chart(page, "entropy").locator(".newest")).to_have_text("2.5")
    assert line_height(page, "entropy", 0.5) and line_height(page, "entropy", 0.25) is None

    later = (
        first | {"step": step, "reward_mean": step % 2, "entropy": None if 1200 < step < 1800 else 1.0}
        for step in range(2, 3001)
    )
    write_lines(folder.metrics, (each | {"loss": 10 ** (each["step"] / 1000)} for each in later), "a")
    expect(chart(page, "loss").locator(".newest")).to_have_text("1000")
    assert [line_height(page, "entropy", across) is None for across in (0.3, 0.5, 0.7)] == [
        False,
        True,
        False,
    ]
    page.mouse.move(*point_at(page, "entropy", 0.5))
    expect(chart(page, "entropy").locator(".readout")).to_contain_text("no value")
    assert line_height(page, "loss", 0.5) < 0.1
    chart(page, "loss").get_by_role("button", name="log").click()
    assert line_height(page, "loss", 0.5) == pytest.approx(0.5, abs=0.05)

    page.mouse.move(*point_at(page, "reward", 0.3))
    readout = chart(page, "reward").locator(".readout")
    expect(readout).to_contain_text("0.50 to 1")  # 0.5 is the mean of eight steps, from 0 to 1.
    page.mouse.down()
    page.mouse.move(*point_at(page, "reward", 0.4), steps=4)
    page.mouse.up()
    expect(page).to_have_url(re.compile(r"/charts\?log=loss&first=(89|90)\d&last=(119|120)\d$"))
    expect(readout.locator("b")).to_have_text(re.compile("^[01]$"))  # Each step now has its own point.
    page.get_by_label("Smoothing").fill("0.5")
    page.reload()  # The address holds all three choices.
    plot(page, "reward").press("Home")
    page.keyboard.press("ArrowRight")
    expect(readout).to_contain_text(re.compile("1smoothed 0.6667|0smoothed 0.3333"))
    page.get_by_role("button", name="Reset zoom").click()
    page.get_by_label("Figure").fill("reward_mean")
    expect(page.locator("[data-chart]")).to_have_count(1)
    page.mouse.click(*point_at(page, "reward", 0.5))
    expect(page).to_have_url(re.compile(r"/samples\?step=1001$"))  # the nearest step that has any


def test_failures_and_every_kind_of_warning_are_on_the_first_screen(visit, stored):
    step = {"reward_mean": 0.9, "samples": 24, "truncated_share": 0.5, "no_signal_share": 0.25}
    steps = [step | {"step": number, "failed": 8 * (number > 3)} for number in range(1, 11)]
    events = [warning("reward_error", "\x1b[31mit raised", 4), *[warning("plan", "few rows")] * 200]
    page = visit(stored.address(stored.add(metrics=steps, events=events)))
    expect(page.locator(".tile.error")).to_have_text("Failed23.3% 56 of 240 samples")
    expect(page.locator(".tile.warning")).to_contain_text("Truncated50%")
    expect(page.locator(".brief > div")).to_have_text(["reward_errorstep 4: it raised", "planfew rows"])
    for key in ("failures", "truncation", "no_signal"):
        expect(chart(page, key)).to_be_in_viewport()
    page.get_by_label("Theme").select_option("dark")
    assert line_height(page, "reward", 0.5)
    button(page, "Enlarge").first.click()
    assert chart(page, "reward").bounding_box()["width"] > 1000


def test_every_logged_figure_has_a_chart_and_each_reward_its_own(tmp_path):
    folder = RunFolder(tmp_path)
    parts = {"rewards": {"exact": 1, "a/b": 300}, "phase_seconds": {"train": 1}, "skipped": "no_tokens"}
    write_lines(folder.metrics, [dict.fromkeys(StepMetrics.model_fields, 1) | parts | {"a_later_one": 2}])
    figures = dict.fromkeys(EvalFigures.model_fields, 0.25) | {
        "rewards": {},
        "metrics": {},
        "pass_at": {1: 1},
    }
    write_lines(folder.evals, [figures | {"step": 0, "slices": {"x/y": figures, "z": figures}}])
    charts = {chart.key: chart for chart in RunCharts(folder).read().charts}
    drawn = {series.figure.partition("/")[0] for chart in charts.values() for series in chart.series}
    repeated = {"eval_reward", "eval_loss", "eval_accuracy"}
    assert drawn == {*StepMetrics.model_fields, "a_later_one", "eval"} - {"step", "skipped", *repeated}
    assert [len(charts[key].series) for key in ("reward", "rewards/exact", "rewards/a/b")] == [1, 1, 1]
    by_slice = charts["eval/slices/reward_mean"].series
    assert [(each.name, each.errors) for each in by_slice] == [("x/y", [0.25]), ("z", [0.25])]


def test_a_range_has_its_own_points_and_the_whole_runs_totals_also_after_a_rewind(tmp_path):
    folder = RunFolder(tmp_path)
    charts = RunCharts(folder)
    for scale, last in ((1, 1050), (1, 5000), (10, 4000)):
        write_lines(folder.metrics, ({"step": step, "loss": scale * step} for step in range(1, last + 1)))
        zoomed = charts.read((1000, 1099))
        wanted = [(step, scale * step) for step in range(1000, min(last + 1, 1100))]
        assert [point[:2] for point in zoomed.charts[0].series[0].points] == wanted
        total = zoomed.totals["loss"]
        assert (total.steps, total.first, total.newest) == (last, scale, scale * last)
    assert charts.read((9000, 9100)).charts[0].series[0].points == []


def test_phases_that_some_steps_lack_still_stack(tmp_path):
    folder, steps = RunFolder(tmp_path), range(1, 4 * MAX_POINTS + 1)
    phases = ({"train": 1} | ({"eval": 2} if step % 4 == 0 else {}) for step in steps)
    write_lines(folder.metrics, ({"step": s, "phase_seconds": p} for s, p in zip(steps, phases, strict=True)))
    train, evaluation = RunCharts(folder).read().charts[0].series
    assert evaluation.points == [(step, 0.5, 0, 2) for step, *_ in train.points]


def test_the_report_refuses_bad_input_and_replaces_only_a_report(tmp_path):
    folder = RunFolder(tmp_path / "run")
    with pytest.raises(BadInput, match="does not exist"):
        write_report(folder.path)
    with pytest.raises(BadInput, match="is no run folder"):
        write_report(tmp_path)
    folder.create("1")
    folder.status.write_text('{"id": "1", "name": "job", "state": "queued"}')
    assert write_report(folder.path) == write_report(folder.path) == folder.path / "report.html"
    before = folder.status.read_text()
    for out, message in (
        (folder.status, "is no report"),
        (tmp_path, "is a folder"),
        (tmp_path / "missing" / "run.html", "cannot write"),
    ):
        with pytest.raises(BadInput, match=message):
            write_report(folder.path, out)
    assert folder.status.read_text() == before
    folder.metrics.write_text("{\n")
    with pytest.raises(BadInput, match="damaged"):
        write_report(folder.path)
