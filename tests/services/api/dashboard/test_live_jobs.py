"""The dashboard in headless Chromium, against real servers and the jobs that they run."""

import json
import re
import shutil
import uuid

import pytest
from playwright.sync_api import expect

from paceline.services.run.folder import RunFolder
from tests.services.api.dashboard.pages import MARKUP, button, chart, chart_keys, open_tab, plot
from tests.services.api.dashboard.stored_runs import write_lines
from tests.services.api.servers import PATIENCE, TOKEN, UNCHECKED_JOB, tiny_job, wait_until

CHARTS = {"reward", "evaluation", "kl", "entropy", "logprob_gap", "length", "time"}
SLOWLY = {"timeout": PATIENCE * 1000}


def test_it_asks_for_the_token_and_then_shows_a_real_run(visit, server, finished):
    page = visit(f"{server.url}/#/jobs/{finished}", expected=["401"])
    field = page.get_by_label("Token", exact=True)
    field.fill("a wrong one")
    field.press("Enter")
    expect(page.get_by_text("refused that token")).to_be_visible()
    field.fill(TOKEN)
    field.press("Enter")
    assert chart_keys(page) >= CHARTS
    assert page.evaluate("[Object.values(sessionStorage), localStorage.length]") == [[TOKEN], 0]
    assert TOKEN not in page.url
    expect(button(page, "Pause")).to_be_disabled()

    metrics = server.get(f"{finished}/metrics")["metrics"]
    plot(page, "reward").press("Home")
    page.keyboard.press("ArrowRight")
    readout = chart(page, "reward").locator(".readout")
    expect(readout.locator("strong")).to_have_text("Step 2")
    assert float(readout.locator("b").first.inner_text()) == pytest.approx(metrics[1]["reward_mean"], 1e-3)
    plot(page, "time").hover()
    expect(chart(page, "time").locator(".readout")).to_contain_text("train")

    open_tab(page, "Samples")
    button(page, "Previous").click()
    expect(page).to_have_url(re.compile(r"/samples\?step=11$"))
    page.reload()  # The token and the step both outlive it.
    expect(page.get_by_label("Step", exact=True)).to_have_value("11")
    expect(page.locator(".group dd").first).to_have_text(re.compile(r"<b>\d</b> \+ 1 ="))
    expect(page.locator(".group tbody tr")).to_have_count(8)
    open_tab(page, "Checkpoints")
    expect(page.locator("tbody td").first).to_have_text("12")
    open_tab(page, "Events")
    expect(page.locator("tbody tr")).to_have_count(len(server.kinds_of_events(finished)))
    open_tab(page, "Logs")
    expect(page.locator(".log")).to_contain_text("I found ***")
    button(page, "Forget token").click()
    expect(field).to_be_visible()


def test_the_printed_link_signs_in_and_leaves_no_token_in_the_address(visit, private):
    job_id = private.submit(UNCHECKED_JOB | {"name": "linked"})
    page = visit(private.link, expected=["401"])
    expect(page.get_by_role("link", name="linked")).to_have_attribute("href", f"#/jobs/{job_id}")
    expect(page).to_have_url(f"{private.url}/#/")
    button(page, "Forget token").click()
    expect(page.get_by_label("Token", exact=True)).to_be_visible()
    page.evaluate("link => { location.href = link }", private.link)  # as when it is pasted into this tab
    expect(page.get_by_role("link", name="linked")).to_be_visible()
    expect(page.get_by_label("Token", exact=True)).to_be_hidden()


def test_resume_says_where_the_job_goes_on_and_asks_before_it_drops_steps(visit, server, tiny):
    job_id = server.submit(
        tiny_job(tiny, steps=10_000, reward="slow.py:length", checkpoint={"every": 10_000})
    )
    server.reach(job_id, "running", step=2)
    page = visit(f"{server.url}/#/jobs/{job_id}", TOKEN)
    button(page, "Cancel…").click()
    expect(page.get_by_role("dialog")).to_contain_text("loses steps 1 to ")
    button(page, "Force cancel").click()
    done = server.reach(job_id, "cancelled")["unsaved_steps"]
    expect(page.get_by_text(f"Resume starts over from step 0, and drops steps 1 to {done}.")).to_be_visible()
    button(page, "Resume").click()
    expect(page.get_by_role("dialog")).to_contain_text(f"It never saved steps 1 to {done}")
    button(page, "Keep them").click()
    assert (server.get(job_id)["state"], len(server.get(f"{job_id}/metrics")["metrics"])) == (
        "cancelled",
        done,
    )
    button(page, "Resume").click()
    button(page, "Drop and resume").click()
    expect(page.locator(".heading .progress")).to_have_text("0 / 10,000")

    server.reach(job_id, "running", step=1)
    server.command(job_id, "cancel")
    saved = server.reach(job_id, "cancelled")["step"]
    expect(page.get_by_text(f"Resume goes on after step {saved}.")).to_be_visible()
    with page.expect_response("**/resume"):  # Nothing is dropped, so nothing is asked.
        button(page, "Resume").click()


def test_charts_grow_and_the_buttons_steer_a_running_job(visit, server, tiny):
    never = {"every": 10_000}  # Only the buttons save.
    job_id = server.submit(tiny_job(tiny, steps=10_000, reward="slow.py:length", checkpoint=never))
    try:
        page = visit(f"{server.url}/#/jobs/{job_id}", TOKEN)
        state, canvas = page.locator(".heading .state"), chart(page, "length").locator("canvas")
        expect(canvas).to_be_attached(**SLOWLY)
        drawn = canvas.evaluate("canvas => canvas.toDataURL()")
        wait_until(lambda: canvas.evaluate("canvas => canvas.toDataURL()") != drawn)
        button(page, "Pause").click()
        expect(state).to_have_text("paused", **SLOWLY)
        paused_at = server.get(job_id)["step"]
        open_tab(page, "Actors")
        expect(page.get_by_role("row").filter(has_text="trainer")).to_contain_text("alive")
        button(page, "Resume").click()
        server.reach(job_id, "running", paused_at + 1)
        open_tab(page, "Checkpoints")
        with page.expect_response("**/checkpoint") as answer:
            button(page, "Checkpoint").click()
        assert answer.value.status == 202
        expect(page.locator("tbody td").first).not_to_have_text(str(paused_at), **SLOWLY)
        button(page, "Cancel…").click()
        button(page, "Save and cancel").click()
        expect(state).to_have_text("cancelled", **SLOWLY)
    finally:
        server.client.post(f"/v1/jobs/{job_id}/cancel?force=true")


def test_refusals_pending_commands_and_a_lost_server_show(visit, held):
    job_id = held.submit(UNCHECKED_JOB)
    page = visit(f"{held.url}/#/jobs/{job_id}", expected=["409", "404", "ERR_FAILED"])
    button(page, "Checkpoint").click()
    expect(page.get_by_text("it has nothing new to save")).to_be_visible()
    button(page, "Cancel…").click()
    button(page, "Keep the job").click()
    assert held.get(job_id)["state"] == "queued"
    button(page, "Cancel…").click()
    with page.expect_request("**/cancel?force=true"):
        button(page, "Force cancel").click()
    expect(page.locator(".heading .state")).to_have_text("cancelled")
    expect(button(page, "Resume")).to_be_enabled()

    page.route("**/v1/**", lambda route: route.abort())
    expect(page.locator("#trouble")).to_contain_text("The server is unreachable")
    button(page, "Resume").click()
    expect(page.get_by_text("Could not resume: the server is unreachable")).to_be_visible()
    page.unroute("**/v1/**")
    expect(page.get_by_text("unreachable")).to_have_count(0)
    recovering = held.get(job_id) | {"state": "recovering", "pending": ["pause"]}
    dead = {"groups": [{"role": "rollout", "actors": [{"rank": 1, "state": "dead"}]}]}
    page.route(f"**/v1/jobs/{job_id}", lambda route: route.fulfill(json=recovering))
    page.route("**/actors", lambda route: route.fulfill(json=dead))
    expect(page.get_by_text("Pending: pause")).to_be_visible()
    expect(page.get_by_text("Dead actors: rollout 1")).to_be_visible()
    page.goto(f"{held.url}/#/jobs/nothing")
    expect(page.get_by_text("no job has this id")).to_be_visible()


def test_markup_stays_text_and_polling_keeps_the_selection(visit, held, stocked):
    folder = RunFolder(held.state / stocked)
    real = json.loads(folder.samples.read_text().splitlines()[-1])
    call = {"function": {"name": MARKUP, "arguments": {"x": 1}}}
    turns = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": MARKUP}]
    sample = real | {
        "step": 13,
        "index": 0,
        "prompt": [{"role": MARKUP, "content": MARKUP}],
        "answer": MARKUP,
        "reward": 1,
    }
    sample |= {"completion": MARKUP, "columns": {MARKUP: MARKUP}, "filtered": True, "truncated": True}
    episode = sample | {"index": 1, "turns": turns, "reward": None, "advantage": None, "rewards": {MARKUP: 1}}
    write_lines(folder.samples, [sample, episode], "a")
    write_lines(folder.events, [{"step": 13, "level": "warning", "kind": MARKUP, "message": MARKUP}], "a")
    folder.controller_log.write_text("a line\n" * 20_000 + f"\x1b[31m{MARKUP}\n")
    injected = "main img, main script, main :text-is('bold')"

    page = visit(f"{held.url}/#/jobs/{stocked}/samples")
    expect(page.locator(".excerpt")).to_have_text([MARKUP] * 4 + [f'{MARKUP}({{"x":1}})', MARKUP])
    expect(page.locator(".mark")).to_have_text(
        ["filtered", "no signal", "truncated", "truncated", "unscored"]
    )
    expect(page.locator(injected)).to_have_count(0)
    button(page, "Previous").focus()
    page.locator(".excerpt").first.evaluate("node => getSelection().selectAllChildren(node)")
    write_lines(folder.samples, [real | {"step": 14, "index": 0}], "a")
    held.command(stocked, "pause")  # The page asks for samples again once the job has changed.
    expect(page.get_by_text("of 14")).to_be_visible()
    assert page.evaluate("String(getSelection())") == MARKUP
    expect(button(page, "Previous")).to_be_focused()
    page.get_by_label("Follow the newest").check()
    expect(page.get_by_label("Step", exact=True)).to_have_value("14")

    for tab, place in (("Charts", ".brief"), ("Events", "tbody"), ("Logs", ".log")):
        open_tab(page, tab)
        expect(page.locator(place)).to_contain_text(MARKUP)
        expect(page.locator(injected)).to_have_count(0)
    log = page.locator(".log")
    log.evaluate("node => node.scrollTop = 100")
    with folder.controller_log.open("a") as file:
        file.write("one more\n")
    expect(log).to_contain_text(f"a line\n{MARKUP}\none more")
    assert log.evaluate("node => node.scrollTop") == 100


def test_the_list_filters_pages_and_compares(visit, held, stocked):
    name = uuid.uuid4().hex[:8]
    ids = [held.submit(UNCHECKED_JOB | {"name": f"{name}-{number}"}) for number in range(26)]
    for job_id in ids[1:]:
        held.command(job_id, "cancel")
    shutil.copy(held.state / stocked / "metrics.jsonl", held.state / ids[0])
    page = visit(f"{held.url}/#/?pick={stocked}")
    rows = page.locator("tbody tr")
    page.get_by_label("Name", exact=True).fill(name)
    expect(page.get_by_text("26 jobs")).to_be_visible()
    expect(rows).to_have_count(25)
    button(page, "Older").click()
    expect(rows).to_have_count(1)
    button(page, "Newer").click()
    expect(rows).to_have_count(25)
    page.get_by_label("State", exact=True).select_option("active")
    expect(rows).to_have_count(1)
    rows.get_by_role("checkbox").check()
    button(page, "Compare 2 runs").click()
    expect(page.locator(".legend.runs button")).to_have_text(["job", f"{name}-0"])
    plot(page, "entropy").focus()
    expect(chart(page, "entropy").locator(".marker")).to_have_count(2)
    button(page, "job").click()
    plot(page, "entropy").focus()
    expect(chart(page, "entropy").locator(".marker")).to_have_count(1)
    held.command(ids[0], "cancel")


def test_the_report_opens_from_a_file(visit, held, stocked, tmp_path):
    folder, out = RunFolder(held.state / stocked), tmp_path / "run.html"
    status = json.loads(folder.status.read_text()) | {"name": f"</title>{MARKUP}", "error": MARKUP}
    folder.status.write_text(json.dumps(status))
    write_lines(folder.metrics, [{"step": 13, "rewards": {MARKUP: 1}}], "a")
    assert held.cli("report", folder.path, "--out", out).strip() == str(out)
    page = visit(out.as_uri())
    assert chart_keys(page) >= CHARTS
    expect(page.locator("h1")).to_have_text(status["name"])
    expect(page.get_by_role("heading", name=f"Reward: {MARKUP}")).to_be_attached()
    expect(page.locator("img")).to_have_count(0)
    plot(page, "kl").hover()
    expect(chart(page, "kl").locator(".readout")).to_contain_text("Step")


@pytest.mark.full
def test_resume_applies_changes_once_it_has_asked(visit, server, tiny):
    job_id = server.submit(tiny_job(tiny, steps=10_000, reward="slow.py:length"))
    server.reach(job_id, "running", step=1)
    server.command(job_id, "cancel")
    saved = server.reach(job_id, "cancelled")["step"]
    job_file = RunFolder(server.state / job_id).job
    job_file.write_text(job_file.read_text().replace("kl_coef: 0.0", "kl_coef: 0.5"))
    page = visit(f"{server.url}/#/jobs/{job_id}/settings?find=kl_coef", TOKEN)
    button(page, "Resume").click()
    expect(page.locator(".heading .state")).to_have_text("failed", **SLOWLY)
    expect(page.locator("tbody td")).to_have_text(["algorithm.kl_coef", "0"])
    button(page, "Resume").click()
    expect(page.get_by_role("dialog")).to_contain_text("kl_coef")
    with page.expect_response("**/resume?apply_changes=true"):
        button(page, "Apply changes and resume").click()
    assert not server.reach(job_id, "running", step=saved + 1)["was_refused"]
    expect(page.locator("tbody td")).to_have_text(["algorithm.kl_coef", "0.5"])
