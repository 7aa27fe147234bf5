"""A researcher's round through the dashboard, on a real sweep of a tiny VLM whose reward sometimes raises."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.services.api.dashboard.pages import button, column, open_tab, point_at
from tests.services.api.dashboard.stored_runs import write_lines
from tests.services.api.servers import PATIENCE, TOKEN, tiny_job
from tests.services.pictures import data_uri, shade

FLAKY = """
def letters(completion):
    if completion[:1].isdigit():
        raise ValueError("a digit")
    return sum(map(str.islower, completion)) / 4
"""
GREY = """image => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d");
  return image.decode().then(() => canvas.drawImage(image, 0, 0) ?? canvas.getImageData(0, 0, 1, 1).data[0]);
}"""


@pytest.fixture
def sweep(server, tiny, tmp_path):
    """Returns the ids of its runs. The answer of each row is the grey level of its picture."""
    for name, levels in (("train", range(0, 240, 30)), ("test", range(15, 240, 60))):
        rows = ({"prompt": "?", "images": [data_uri(shade(level))], "answer": str(level)} for level in levels)
        write_lines(tmp_path / f"{name}.jsonl", rows)
    (tmp_path / "flaky.py").write_text(FLAKY)
    job = tiny_job(
        lambda: tiny("idefics3"),
        steps=8,
        data={"train": "train.jsonl", "eval": "test.jsonl"},
        reward=["exact", "flaky.py:letters"],
        algorithm={"group_size": 8},
        eval={"every": 4, "samples": 4},
        checkpoint={"every": 4, "keep": "all", "best": "reward_mean"},
    )
    (tmp_path / "shades.json").write_text(json.dumps(job))
    server.cli("submit", "shades.json", "--sweep", "optimizer.lr=1e-6,3e-3", cwd=tmp_path)
    ids = server.ids(name="shades")[::-1]
    return [server.reach(job_id, "succeeded")["id"] for job_id in ids]


@pytest.mark.full
def test_from_a_sweep_to_its_best_run_its_samples_an_export_and_a_fork(visit, server, sweep):
    results = {job_id: server.get(f"{job_id}/evals")["evals"][-1]["reward_mean"] for job_id in sweep}
    best = max(results, key=results.get)
    page = visit(f"{server.url}/#/?name=shades", TOKEN)
    expect(page.locator("tbody tr")).to_have_count(2)
    expect(page.locator("tbody tr").first).to_contain_text(f"reward {results[sweep[1]]:.2f}"[:-1])
    page.get_by_label("Compare all on this page").check()
    button(page, "Compare 2 runs").click()
    expect(page.locator("th.setting")).to_have_text(["optimizer.lr"])
    button(page, "Held-out reward").click()
    shown = [float(text.split()[0]) for text in column(page, "Held-out reward").all_inner_texts()]
    assert shown == pytest.approx(sorted(results.values(), reverse=True), rel=5e-3)
    assert shown[0] > shown[1]

    page.mouse.click(*point_at(page, "evaluation", 0.99, up=0.99))
    expect(page).to_have_url(re.compile(rf"/jobs/{best}/samples\?step=8&held_out=true$"))
    expect(page.locator(".group")).to_have_count(4)
    for group in page.locator(".group").all():
        expect(group.locator("img")).to_have_attribute("src", re.compile("^data:image/jpeg"))
        level = int(group.locator("dd").last.inner_text())
        assert group.locator("img").evaluate(GREY) == pytest.approx(level, abs=2)

    steps = server.get(f"{sweep[0]}/metrics")["metrics"]
    worst = max(steps, key=lambda step: step["failed"])
    page.goto(f"{server.url}/#/jobs/{sweep[0]}")
    expect(page.locator(".tile.error")).to_contain_text(f"{sum(s['failed'] for s in steps)} of 128 samples")
    expect(page.locator(".brief")).to_contain_text("reward_error")
    page.mouse.click(*point_at(page, "failures", worst["step"] / 8 - 0.01))
    page.get_by_label("Flag").select_option("failed")
    expect(page.locator(".sample-error")).to_contain_text(["a digit"] * worst["failed"])
    expect(page.locator(".group img").first).to_have_attribute("src", re.compile("^data:image/jpeg"))

    page.goto(f"{server.url}/#/jobs/{best}")
    open_tab(page, "Checkpoints")
    expect(page.locator("tbody .mark")).to_have_text(["best"])
    button(page, "Export model").last.click()
    expect(page.get_by_text(f"paceline export {best} --step 4")).to_be_visible(timeout=PATIENCE * 1000)
    assert "config.json" in [file["name"] for file in server.get(f"{best}/exports/model", step=4)["files"]]
    button(page, "Fork…").last.click()
    page.get_by_label("Settings to change").fill("name=onward\noptimizer.lr=1e-4")
    button(page, "Start the fork").click()
    expect(page.locator("h1")).to_have_text("onward")
    expect(page.locator(".heading")).to_contain_text(f"forked from {server.get(best)['name']} at step 4")
    open_tab(page, "Settings")
    expect(page.get_by_role("row").filter(has_text="optimizer.lr")).to_contain_text("1e-4")
