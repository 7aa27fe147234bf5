import subprocess
import sys

import pytest

from paceline.protocol.errors import BadInput
from paceline.workers.runtime.plugins import load_function


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def plugin(path, source, name="f"):
    path.parent.mkdir(exist_ok=True)
    path.write_text(source)
    return load_function(f"{path}:{name}")


def test_a_file_named_like_a_library_replaces_nothing(tmp_path):
    assert plugin(tmp_path / "json.py", "import json\ndef f(): return json.dumps(1)")() == "1"


def test_files_of_one_name_in_two_folders_stay_apart(tmp_path):
    first, second = (
        plugin(tmp_path / name / "mine.py", f"def f(): return '{name}'") for name in ("a", "b:c")
    )
    assert (first(), second()) == ("a", "b:c")


def test_a_file_runs_once_and_not_as_a_script(tmp_path):
    first = plugin(tmp_path / "mine.py", "def f(): ...\nif __name__ == '__main__': raise SystemExit")
    assert load_function(f"{tmp_path}/mine.py:f") is first


def test_a_file_can_import_its_neighbours_and_define_dataclasses(tmp_path):
    (tmp_path / "next_door.py").write_text("VALUE = 5")
    source = "import dataclasses, next_door\n@dataclasses.dataclass\nclass f:\n  x: 'int' = next_door.VALUE"
    assert plugin(tmp_path / "mine.py", source)().x == 5


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def scores(): ...", "no function 'score'; did you mean 'scores'"),
        ("score = 3", "no function 'score'; known: none"),
        ("def score(:", r"SyntaxError: .*mine.py, line 1"),
        ("\nimport not_installed_anywhere", r"ModuleNotFoundError: .*\(mine.py, line 2\)"),
        ("raise SystemExit(1)", "failed to load: SystemExit"),
    ],
)
def test_a_broken_file_is_bad_input_with_its_line(tmp_path, source, message):
    with pytest.raises(BadInput, match=message):
        plugin(tmp_path / "mine.py", source, "score")


def test_a_missing_or_foreign_file_is_bad_input(tmp_path):
    with pytest.raises(BadInput, match="does not exist"):
        load_function(f"{tmp_path}/absent.py:f")
    with pytest.raises(BadInput, match="is not a Python file"):
        plugin(tmp_path / "mine.txt", "def f(): ...")


def test_a_plugin_imports_its_projects_own_services_workers_and_protocol(tmp_path):
    for number, package in enumerate(("services", "workers", "protocol"), 1):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text(f"VALUE = {number}")
    (tmp_path / "mine.py").write_text(
        "import protocol, services, workers\n"
        "f = lambda: [each.VALUE for each in (services, workers, protocol)]"
    )
    code = "from paceline.workers.runtime.plugins import load_function as load; print(load('mine.py:f')())"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "[1, 2, 3]\n"


def test_an_installed_module_is_named_with_dots():
    assert load_function("os.path:basename")("a/b") == "b"
    with pytest.raises(BadInput, match=r"os\.absent failed to load: ModuleNotFoundError"):
        load_function("os.absent:f")


@pytest.mark.parametrize("package", ["own_kit", "json", "with-dash"])
def test_a_file_in_a_package_imports_relatively_even_if_another_has_its_name(tmp_path, package):
    (inner := tmp_path / package / "inner").mkdir(parents=True)
    (inner.parent / "__init__.py").write_text("TOP = 1")
    (inner / "__init__.py").touch()
    (inner / "near.py").write_text("NEAR = 2")
    source = "from .. import TOP\nfrom .near import NEAR\ndef f(): return TOP, NEAR"
    assert plugin(inner / "mine.py", source)() == (1, 2)


def test_a_file_without_relative_imports_does_not_run_its_package(tmp_path):
    (tmp_path / "__init__.py").write_text("raise SystemExit")
    assert plugin(tmp_path / "mine.py", "def f(): return 1")() == 1
