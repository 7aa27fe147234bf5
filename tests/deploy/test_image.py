"""The Dockerfile's lines, run in a temporary folder. A new virtual environment stands for the base image."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from functools import partial
from pathlib import Path

import pytest

from tests.deploy.pods import bearing, end, family_of, free_ports, is_healthy
from tests.deploy.sources import MANUAL, ROOT, dockerfile, image_variables
from tests.services.api.servers import PATIENCE, QUIET, TOKEN, wait_until

NEED_ROOT = ("apt-get", "useradd")


class Image:
    def __init__(self, root, borrows_dependencies):
        self.root, self.folder, self._borrows = root, root, borrows_dependencies
        self.python = root / "python"
        venv.create(self.python, with_pip=not self._borrows, symlinks=True)
        [self.packages] = self.python.glob("lib/*/site-packages")
        if self._borrows:  # Python does not follow .pth files from there, so the checkout stays out of sight.
            (self.packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        path = os.pathsep.join(
            [str(self.python / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]
        )
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHONPATH", "RAY_"))}
        self.environment = inherited | {"PATH": path}

    def inside(self, path):
        return self.root / path[1:] if path.startswith("/") else self.folder / path

    def build(self):
        for word, rest in dockerfile():
            if word == "WORKDIR":
                self.folder = self.inside(rest)
                self.folder.mkdir(parents=True)
            elif word == "COPY":
                *sources, target = rest.split()
                for source in sources:
                    copy = (
                        partial(shutil.copytree, symlinks=True) if (ROOT / source).is_dir() else shutil.copy
                    )
                    copy(ROOT / source, self.inside(target))
            elif word == "RUN":
                self._run(re.sub(r"^--mount=\S+", "", rest).strip())

    def _run(self, line):
        if not line.startswith(NEED_ROOT) and not (self._borrows and "--requirements" in line):
            subprocess.run(["sh", "-c", line], cwd=self.folder, env=self.environment, check=True)


def test_the_build_context_holds_just_what_is_copied():
    copied = {source for word, rest in dockerfile() if word == "COPY" for source in rest.split()[:-1]}
    rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    assert rules[0] == "*"
    assert {rule[1:] for rule in rules if rule.startswith("!")} == copied


def test_the_manual_names_the_lines_that_are_not_run():
    assert all(f"`RUN {command}`" in MANUAL.read_text() for command in NEED_ROOT)


@pytest.mark.parametrize(
    "borrows_dependencies", [True, pytest.param(False, marks=pytest.mark.full)], ids=["quick", "whole"]
)
def test_the_images_lines_install_a_server_that_answers(tmp_path, borrows_dependencies):
    image = Image(tmp_path, borrows_dependencies)
    image.build()
    assert (image.packages / "paceline" / "services" / "cli" / "quickstart.yaml").is_file()
    assert image.inside("/opt/paceline/examples/own_reward.yaml").is_file()
    assert (image.folder / "ray_bootstrap_config.yaml").is_file()
    if not borrows_dependencies:
        pins = (ROOT / "constraints.txt").read_text().split()
        for name in ("ray", "torch", "triton", "vllm"):
            [found] = image.packages.glob(f"{name}-*.dist-info")
            assert found.stem.replace("-", "==") in pins

    [port] = free_ports(1)
    swaps = {"0.0.0.0": "127.0.0.1", dict(dockerfile())["EXPOSE"]: str(port)}
    command = [swaps.get(word, word) for word in json.loads(dict(dockerfile())["CMD"])]
    command = [str(image.inside(word)) if word.startswith("/") else word for word in command]
    variables = {k: str(image.inside(v)) if v.startswith("/") else v for k, v in image_variables().items()}
    server = subprocess.Popen(
        [image.python / "bin" / command[0], *command[1:]],
        cwd=image.folder,
        env=image.environment | variables | QUIET | {"HOME": str(image.folder), "PACELINE_TOKEN": TOKEN},
        start_new_session=True,
    )
    try:
        wait_until(lambda: server.poll() is not None or is_healthy(port, "/readyz"))
        with bearing(port, TOKEN) as client:
            assert client.get("/v1/jobs").json()["jobs"] == []
            assert client.get("/").headers["content-type"].startswith("text/html")
    finally:
        started = family_of(server)
        try:
            server.terminate()
            server.wait(PATIENCE)
        finally:
            end(started)
            shutil.rmtree(image.python)  # Gigabytes, which pytest would keep.
    assert server.returncode == 0
