import sys
from pathlib import Path

import pytest

import workers
from protocol.errors import BadInput
from workers.plugins import load_function, refuse_shadowing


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


@pytest.mark.parametrize("shadow", ["workers.py", "services/__init__.py", "protocol.py"])
def test_a_file_that_shadows_one_of_our_packages_is_named(tmp_path, shadow):
    (tmp_path / shadow).parent.mkdir(exist_ok=True)
    (tmp_path / shadow).touch()
    with pytest.raises(BadInput, match=f"{shadow} shadows Paceline's own package"):
        plugin(tmp_path / "mine.py", "def f(): ...")


def test_our_own_root_and_plain_folders_shadow_nothing(tmp_path):
    (tmp_path / "services").mkdir()
    assert plugin(tmp_path / "mine.py", "def f(): return 1")() == 1
    refuse_shadowing(Path(workers.__file__).parents[1])
