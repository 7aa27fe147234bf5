"""A wheel and a git URL, each installed outside the checkout. The dependencies are borrowed."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import httpx
import pytest

from paceline.services.cluster.own_cluster import OwnCluster
from tests.deploy.pods import end, family_of, free_ports, is_healthy
from tests.deploy.sources import ROOT, write_project
from tests.services.api.servers import PATIENCE, QUIET, wait_until
from tests.services.jobs import records

UV = Path(sys.executable).with_name("uv")
PACKAGES = ("paceline", "protocol", "workers", "services")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_of_checkout(folder):
    """The copy has the changes that are not committed yet, and nothing from earlier builds."""
    for name in PACKAGES:
        shutil.copytree(
            ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def wheel(source):
    run(UV, "build", "--wheel", "--no-build-isolation", "--python", sys.executable, cwd=source)
    [built] = source.glob("dist/*.whl")
    return built


def git_url(source):
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "All", cwd=source)
    return f"git+{source.as_uri()}"


def files_in(root):
    folders = os.walk(root / "paceline", followlinks=True)
    found = (Path(folder, name) for folder, _, names in folders for name in names)
    return {file.relative_to(root) for file in found if "__pycache__" not in file.parts}


@pytest.mark.parametrize("package", [wheel, pytest.param(git_url, marks=pytest.mark.full)])
def test_an_install_runs_the_demo_and_serves_the_dashboard(tmp_path, tiny, package):
    source, python = copy_of_checkout(tmp_path / "source"), tmp_path / "python"
    venv.create(python, symlinks=True)
    [packages] = python.glob("lib/*/site-packages")
    # Python does not follow .pth files from there, so the checkout stays out of sight.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = "--no-deps", "--no-cache", "--no-build-isolation"
    run(UV, "pip", "install", "--python", python / "bin/python", *options, package(source))
    shutil.rmtree(source)
    assert files_in(packages) == files_in(ROOT)
    assert [name for name in PACKAGES if (packages / name).exists()] == ["paceline"]
    assert list(packages.glob("paceline-*.dist-info/licenses/LICENSE"))

    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHONPATH", "RAY_"))}
    paceline, options = python / "bin/paceline", {"cwd": tmp_path, "env": inherited | QUIET}
    assert run(paceline, "--version", **options).startswith("paceline 0.")
    shrunk = f"model={tiny()}", "steps=1", "eval.prompts=2", "algorithm.kl_coef=0"
    write_project(tmp_path)
    shown = run(paceline, "demo", *shrunk, "reward=[numeric, 'own.py:from_the_project']", **options)
    assert records(tmp_path / "runs/ages", "metrics")[0]["rewards"]["from_the_project"] == 7
    assert all(heading in shown for heading in ("completion", "expected", "advantage"))
    assert (tmp_path / "runs/ages/model/model.safetensors").is_file()

    [port] = free_ports(1)
    server = subprocess.Popen([paceline, "serve", "--port", str(port)], start_new_session=True, **options)
    try:
        wait_until(lambda: server.poll() is not None or is_healthy(port, "/readyz"))
        assert server.poll() is None, OwnCluster(tmp_path / "runs/service").log.read_text()
        for path, name in (("/", "index.html"), ("/static/uplot/uPlot.min.css", "uplot/uPlot.min.css")):
            page = httpx.get(f"http://127.0.0.1:{port}{path}", trust_env=False)
            assert page.content == (ROOT / "services/dashboard/static" / name).read_bytes()
    finally:
        started = family_of(server)
        try:
            server.terminate()
            server.wait(PATIENCE)
        finally:
            end(started)
