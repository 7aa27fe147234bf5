"""The view of a step's samples."""

import re

from playwright.sync_api import expect

from paceline.protocol.redaction import remember_secret
from tests.services.api.dashboard.pages import MARKUP, button, overflows
from tests.services.api.dashboard.stored_runs import sample
from tests.services.pictures import saved, shade

LOOKALIKES = ["42", "42 ", "42\n", "4\u200b2", "\ufeff42", "42\u00a0", "\t42"]
SIGNS = (
    "node => [...node.querySelectorAll('.unseen')].map(each => getComputedStyle(each, '::before').content)"
)


def test_answers_that_read_alike_look_different_and_can_be_sorted_filtered_and_searched(visit, stored):
    alike = [sample(2, index, text, float(index == 0)) for index, text in enumerate(LOOKALIKES)]
    failed = sample(2, 0, "Forty", -1.0, row=1, error="\x1b[31mit raised")
    others = [failed, sample(2, 1, "x" * 3000, 3.0, row=1), sample(2, 2, "?", None, row=1)]
    held_out = [sample(step, 0, f"after {step}", 1.0, slice="sums") for step in (0, 20, 40)]
    page = visit(stored.address(stored.add(samples=alike + others, eval_samples=held_out), "samples"))
    texts = page.locator(".completion .excerpt")
    expect(texts).to_have_count(10)
    assert texts.all_text_contents()[:7] == LOOKALIKES  # So a copy is exact.
    signs = ["".join(text.evaluate(SIGNS)).strip('"') for text in texts.all()[:7]]
    assert signs == ["", "·", "↵", "U+200B", "U+FEFF", "U+00A0", "→"]
    page.set_viewport_size({"width": 360, "height": 700})
    assert not overflows(page)

    rewards = page.locator("td.number b")
    page.get_by_label("Order").select_option("Highest reward")
    expect(rewards).to_have_text(["3", "-1", "–", "1", *"000000"])  # noqa: RUF001
    page.get_by_label("Flag").select_option("Failed (1)")
    expect(page.locator(".sample-error")).to_have_text("it raised")
    expect(rewards).to_have_text(["-1"])
    page.get_by_label("Flag").select_option("")
    page.get_by_label("Search").fill("FORTY")
    page.reload()
    expect(page.get_by_text("1 of 10 samples")).to_be_visible()
    page.get_by_label("Search").fill("")
    page.get_by_label("Rows").select_option("Held-out")
    expect(texts).to_have_text(["after 0"])
    button(page, "Next").click()
    expect(texts).to_have_text(["after 20"])
    expect(page.locator(".mark")).to_have_text(["sums"])
    expect(page).to_have_url(re.compile("step=20"))


def test_an_episode_shows_its_calls_branches_and_error(visit, stored):
    def call(parent, branch, reply):
        turns = {
            "messages": [{"role": "user", "content": MARKUP}],
            "reply": {"role": "assistant", "content": reply},
        }
        sizes = {"prompt_tokens": 9, "sampled_tokens": 2, "finish_reason": "stop"}
        return {"parent": parent, "branch": branch} | turns | sizes

    calls = [call(None, 0, "first"), call(0, None, "retried"), call(None, 1, "compacted")]
    episode = sample(1, 0, "compacted", 0.0, calls=calls, branches=2, error="the agent timed out")
    page = visit(stored.address(stored.add(samples=[episode]), "samples"))
    expect(page.locator(".sample-error")).to_have_text("the agent timed out")
    page.get_by_text("3 calls · 2 branches · 1 not trained").click()
    expect(page.locator(".calls .mark")).to_have_text(["branch 0", "not trained", "branch 1"])
    expect(page.locator(".calls li").nth(1)).to_contain_text("continues call 0")
    expect(page.locator(".calls li").nth(1).locator(".excerpt")).to_have_text([MARKUP, "retried"])


def test_a_search_finds_no_secret_and_only_thumbnails_are_served(stored, tmp_path):
    remember_secret("a-secret-of-the-dashboard")
    folder = stored.add(samples=[sample(1, 0, "I saw a-secret-of-the-dashboard", 1.0)])

    def get(path, **query):
        return stored.client.get(f"/jobs/{folder.path.name}/{path}", params=query)

    assert [get("samples", search=text).json()["matches"] for text in ("i saw", "saw a-sec")] == [1, 0]
    folder.picture("a" * 32).parent.mkdir()
    folder.picture("a" * 32).write_bytes(content := saved(shade(9), "JPEG"))
    (tmp_path / "other.jpg").write_bytes(content)
    folder.picture("b" * 32).symlink_to(tmp_path / "other.jpg")
    assert get(f"pictures/{'a' * 32}").content == content
    names = ("b" * 32, "c" * 32, "job.yaml")
    assert [get(f"pictures/{name}").status_code for name in names] == [404, 404, 422]
