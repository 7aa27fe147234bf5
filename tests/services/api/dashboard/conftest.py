import json
import os

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.programs import program
from tests.services.api.dashboard.stored_runs import serving_folders
from tests.services.api.servers import TOKEN

QUIET_BROWSER = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]


@pytest.fixture(scope="module")
def browser():
    path = program("chromium")
    expect.set_options(timeout=30_000)  # Other tests may keep the machine busy.
    with sync_playwright() as playwright:
        # Playwright adds --no-sandbox unless it is asked for the sandbox, which root cannot have.
        sandbox = os.geteuid() != 0
        browser = playwright.chromium.launch(
            executable_path=path, args=QUIET_BROWSER, chromium_sandbox=sandbox
        )
        yield browser
        browser.close()


@pytest.fixture
def visit(browser, request):
    """Opens an address. Any console error but the `expected`, or request to another place, fails the test."""
    context = browser.new_context(viewport={"width": 1280, "height": 800})
    page, problems, requests, places, allowed = context.new_page(), [], [], [], []
    page.on("console", lambda message: message.type in ("error", "warning") and problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(str(error)))
    context.on("request", lambda sent: requests.append(sent.url))

    def visit(address, token=None, expected=()):
        # Added last, this runs first: a page that outlived its server would poll it in vain.
        request.node.addfinalizer(context.close)
        places.append(address.partition("#")[0])
        allowed.extend(expected)
        if token:
            page.add_init_script(f"sessionStorage.setItem('paceline-token', {json.dumps(token)})")
        page.goto(address)
        return page

    yield visit
    context.close()
    assert [text for text in problems if not any(part in text for part in allowed)] == []
    assert [url for url in requests if not url.startswith(tuple(places)) or TOKEN in url] == []


@pytest.fixture
def stored(tmp_path):
    with serving_folders(tmp_path) as server:
        yield server
