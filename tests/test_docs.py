"""The manual against the code."""

import re
import shlex
from pathlib import Path
from typing import get_args

import pytest
import typer
import yaml

from docs.key_tables import with_tables
from paceline.protocol.config.algorithms import ALGORITHMS
from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.job_file import load_job
from paceline.protocol.records import EventKind, StepMetrics
from paceline.services.cli.main import QUICKSTART, app
from tests.manual import PAGES, ROOT, blocks

SMALLEST_JOB = {"model": "owner/model", "data": {"train": "train.jsonl"}, "reward": "exact"}


def named(cases):
    return [pytest.param(page, case, id=f"{page.name}-{n}") for n, (page, case) in enumerate(cases)]


@pytest.mark.parametrize(
    ("page", "model"),
    [
        ("job-file.md", JobSpec),
        ("metrics.md", StepMetrics),
        *(("algorithms.md", s) for s in ALGORITHMS.values()),
    ],
)
def test_every_key_is_in_the_manual(page, model):
    mentioned = re.findall(r"`(?:\w+\.)*(\w+)[`:]", (ROOT / "docs" / page).read_text())
    assert not set(model.model_fields) - set(mentioned)


def test_every_kind_of_event_is_in_the_manual():
    manual = (ROOT / "docs/metrics.md").read_text().partition("## Events")[2]
    assert [kind for kind in get_args(EventKind) if f"`{kind}`" not in manual] == []


def test_the_tables_of_keys_are_the_schemas():
    stale = [page.name for page in PAGES if with_tables(page.read_text()) != page.read_text()]
    assert not stale, "run make docs"


@pytest.mark.parametrize(("page", "text"), named((p, text) for p in PAGES for text in blocks(p, "yaml")))
def test_every_job_file_and_part_of_one_loads(tmp_path, page, text):
    shown = yaml.safe_load(text)
    is_distilling = shown.get("algorithm", {}).get("name") == "distill"
    rest = {k: v for k, v in SMALLEST_JOB.items() if k not in shown and not (is_distilling and k == "reward")}
    (tmp_path / "job.yaml").write_text(text + (yaml.safe_dump(rest) if rest else ""))
    assert shown.keys() <= load_job(tmp_path / "job.yaml").model_fields_set


def commands(page):
    for text in blocks(page, "sh"):
        for line in re.findall(r"^paceline (.*)", text, re.MULTILINE):
            yield [word for word in shlex.split(line, comments=True) if word != "&"]


@pytest.mark.parametrize(("page", "words"), named((p, words) for p in PAGES for words in commands(p)))
def test_every_command_parses_with_its_overrides(tmp_path, page, words):
    name, *arguments = words
    given = typer.main.get_command(app).commands[name].make_context(name, arguments).params
    if overrides := given.get("overrides"):
        (readmes := tmp_path / "job.yaml").write_text(blocks(ROOT / "README.md", "yaml")[0])
        named_file = next((word for word in arguments if word.endswith(".yaml")), None)
        file = {None: QUICKSTART, "job.yaml": readmes}.get(named_file) or ROOT / named_file
        assert load_job(file, overrides) != load_job(file)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / Path(path or page.name)
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", [p for p in PAGES if p.name != "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_path_and_benchmark_that_is_named_exists(page):
    text = page.read_text()
    paths = re.findall(r"`((?:protocol|workers|services|tests|deploy|docs|examples)/[\w./-]*)`", text)
    modules = re.findall(r"python -m ((?:benchmarks|tests|docs)\.[\w.]*\w)", text)
    for module in (module.replace(".", "/") for module in modules):
        paths.append(f"{module}/__main__.py" if (ROOT / module).is_dir() else f"{module}.py")
    assert [path for path in paths if not (ROOT / path).exists()] == []
