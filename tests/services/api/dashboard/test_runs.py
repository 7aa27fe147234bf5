"""Finding, comparing and telling apart many runs."""

import time

from playwright.sync_api import expect

from paceline.services.run.checkpoints import MANIFEST, path_of
from tests.services.api.dashboard.pages import button, chart, column, open_tab, overflows, plot
from tests.services.api.dashboard.stored_runs import serving_folders
from tests.services.api.servers import TOKEN


def test_a_comparison_shows_every_run_with_what_differs_and_sorts(visit, stored):
    def run(number):
        settings = {"name": f"{'long' * 22}-{number}", "optimizer": {"lr": float(f"{number + 1}e-6")}}
        evals = [{"step": 1, "reward_mean": (number * 3 % 10) / 10, "prompts": 4}] if number else []
        return stored.add(settings, metrics=[{"step": 1, "reward_mean": number}], evals=evals)

    ids = [run(number).path.name for number in range(10)]
    page = visit(stored.url, expected=["404"])
    expect(page.locator("tbody tr")).to_have_count(10)
    assert not overflows(page)
    page.get_by_label("Compare all on this page").check()
    button(page, "Compare 10 runs").click()
    expect(page.locator("th.setting")).to_have_text(["optimizer.lr"])
    plot(page, "reward").focus()
    expect(chart(page, "reward").locator(".readout b")).to_have_text(list("9876543210"))
    button(page, "optimizer.lr").click()
    expect(column(page, "optimizer.lr")).to_have_text([*(f"{n}e-6" for n in range(1, 10)), "1e-5"])
    for order in ("987654321", "123456789"):  # The run without a result stays last.
        button(page, "Held-out reward").click()
        expect(column(page, "Held-out reward")).to_have_text([*(f"0.{n}" for n in order), "–"])  # noqa: RUF001
    page.set_viewport_size({"width": 360, "height": 700})
    assert not overflows(page)

    gone = [f"gone-{number}" for number in range(32)]
    page.goto(f"{stored.url}/#/compare?" + "&".join(f"job={each}" for each in [*ids, *gone]))
    expect(page.get_by_text("2 of these 42 are left out")).to_contain_text("gone-0 is left out: no job")


def test_settings_name_no_secret_and_the_filter_finds_ids_and_accents(visit, stored):
    reward = [{"name": "judge.py:grade", "options": {"api_key": "sk-0123456789abcdefghij"}}]
    folder = stored.add({"name": "Évaluation", "reward": reward, "seed": 7})
    stored.add({"name": "other"})
    for text in ("evalu", "ÉVALU", "e\u0301valu", folder.path.name[:8]):
        assert [job["name"] for job in stored.client.get("/jobs", params={"name": text}).json()["jobs"]] == [
            "Évaluation"
        ]
    page = visit(stored.address(folder))
    open_tab(page, "Settings")
    rows = page.locator("tbody tr")
    expect(rows.filter(has_text="seed")).to_have_text(["seed7"])
    expect(rows.filter(has_text="api_key")).to_contain_text("${env:REWARD_GRADE_API_KEY}")
    expect(rows.filter(has_text="optimizer.lr")).to_have_count(0)
    page.get_by_label("Show defaults too").check()
    expect(rows.filter(has_text="optimizer.lr")).not_to_have_count(0)
    assert "0123456789" not in page.content()


def test_after_a_refusal_resume_asks_before_it_applies_changes(visit, stored):
    folder = stored.add()
    (checkpoint := path_of(folder.checkpoints, 4)).mkdir(parents=True)
    (checkpoint / MANIFEST).write_text("{}")
    stored.change(folder, state="failed", error="kl_coef has changed", was_refused=True)
    page = visit(stored.address(folder))
    button(page, "Resume").click()
    expect(page.get_by_role("dialog")).to_contain_text("kl_coef has changed")
    button(page, "Apply changes and resume").click()
    expect(page.locator(".heading .state")).to_have_text("queued")
    entry = stored.store.catalog.find(folder.path.name)
    assert (entry.applies_changes, entry.was_refused) == (True, False)


def test_the_clock_stands_still_in_the_queue(stored):
    folder, stretches = stored.add(), []
    for state in ("running", "queued", "running"):
        started = time.time()
        assert bool(stored.change(folder, state=state, has_process=True).running_since) == (
            state == "running"
        )
        time.sleep(0.1)
        job = stored.change(folder, state="queued", has_process=False)
        stretches.append(time.time() - started)
    assert job.running_since is None
    assert 0.2 <= job.run_seconds <= stretches[0] + stretches[2]


def test_a_new_tab_gets_the_token_from_an_open_one_and_all_forget_it_together(visit, tmp_path):
    with serving_folders(tmp_path, TOKEN) as stored:
        folder = stored.add({"name": "private"})
        page = visit(f"{stored.url}/#/", expected=["401"])
        page.get_by_label("Token", exact=True).fill(TOKEN)
        button(page, "Sign in").click()
        (other := page.context.new_page()).goto(stored.address(folder))
        expect(other.locator("h1")).to_have_text("private")
        expect(other.get_by_label("Token", exact=True)).to_be_hidden()
        assert other.evaluate("[localStorage.length, document.cookie]") == [0, ""]
        button(other, "Forget token").click()
        for each in (page, other):
            expect(each.get_by_label("Token", exact=True)).to_be_visible()
        page.context.close()  # Its pages would poll the ended server.
