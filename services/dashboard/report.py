"""A run's charts as one HTML file, drawn by the dashboard's own code."""

import base64
import hashlib
import html
import json
import posixpath
import re
import tempfile
from pathlib import Path

from paceline.protocol.errors import BadInput
from paceline.protocol.records import JobStatus, RunInfo
from paceline.protocol.redaction import redact
from paceline.services.dashboard.charts import RunCharts
from paceline.services.run.files import read_record
from paceline.services.run.folder import RunFolder, remember_secrets_in_folder

_STATIC = Path(__file__).with_name("static")
_IMPORT = re.compile(r'^import \{[^}]*\} from "([\w./-]+\.js)";\n', re.MULTILINE)
_OPENING = '<!doctype html>\n<html lang="en">\n<meta name="generator" content="paceline report">\n'


def write_report(run: Path, out: Path | None = None) -> Path:
    """By default, `out` is report.html in the run folder."""
    page = _page(RunFolder(run))
    out = out or run / "report.html"
    try:
        _refuse_other_file(out)
        # In a folder of its own, as any fixed name for the unfinished file may be someone's file.
        with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
            partial = Path(scratch, "report")
            partial.write_text(page, encoding="utf-8")
            partial.replace(out)
    except OSError as error:
        raise BadInput(f"cannot write {out}: {error.strerror}; choose another file with --out") from None
    return out


def _refuse_other_file(out: Path) -> None:
    if out.is_dir():
        raise BadInput(f"{out} is a folder; give --out a file's name")
    if out.is_file():
        with out.open(encoding="utf-8", errors="replace") as file:
            if file.read(len(_OPENING)) == _OPENING:
                return
    if out.exists() or out.is_symlink():
        raise BadInput(f"{out} exists and is no report; choose another file with --out")


def _status(folder: RunFolder) -> JobStatus:
    if not folder.path.exists():
        raise BadInput(f"{folder.path} does not exist; give a run's folder")
    for path in (folder.info, folder.status):
        if not path.is_file():
            raise BadInput(f"{folder.path} is no run folder: it has no {path.name}")
    read_record(folder.info, RunInfo)  # It refuses a newer format.
    return read_record(folder.status, JobStatus)


def _page(folder: RunFolder) -> str:
    remember_secrets_in_folder(folder)
    status = redact(_status(folder))
    run = {
        "status": status.model_dump(mode="json"),
        **redact(RunCharts(folder).read()).model_dump(mode="json"),
    }
    data = json.dumps(run).replace("<", "\\u003c")  # Without a "<", no name can end the script element.
    style = "".join(map(_static, ("uplot/uPlot.min.css", "styles/base.css", "styles/charts.css")))
    uplot = f"/* uPlot: {_static('uplot/LICENSE')} */\n{_static('uplot/uPlot.iife.min.js')}\n"
    script = uplot + _joined("report.js", set())
    policy = f"default-src 'none'; style-src '{_digest(style)}'; script-src '{_digest(script)}'"
    return f"""{_OPENING}<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{html.escape(status.name)} · Paceline report</title>
<style>{style}</style>
<main><noscript>The charts need JavaScript.</noscript></main>
<script type="application/json" id="run">{data}</script>
<script type="module">{script}</script>
</html>
"""


def _joined(name: str, seen: set[str]) -> str:
    """Joins a module with its imports. They share one scope, so their top-level names must differ."""
    if name in seen:
        return ""
    seen.add(name)
    source = _static(name)
    imports = (posixpath.normpath(f"{name}/../{each}") for each in _IMPORT.findall(source))
    return "".join(_joined(each, seen) for each in imports) + _IMPORT.sub("", source)


def _static(name: str) -> str:
    return (_STATIC / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
