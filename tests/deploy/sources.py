"""Reading what deploy/ and its manual hold."""

import functools
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
MANUAL = ROOT / "docs" / "deploy.md"


@functools.cache
def manifests():
    if shutil.which("kustomize"):
        command = ["kustomize", "build"]
    elif shutil.which("kubectl"):
        command = ["kubectl", "kustomize"]
    else:
        give_up = pytest.fail if "CI" in os.environ else pytest.skip
        give_up("rendering the manifests needs kustomize or kubectl on PATH")
    rendered = subprocess.check_output([*command, ROOT / "deploy" / "kuberay"], text=True)
    return list(yaml.safe_load_all(rendered))


def spec_of(kind):
    [manifest] = [each for each in manifests() if each["kind"] == kind]
    return manifest["spec"]


def ray_groups():
    cluster = spec_of("RayCluster")
    return {"head": cluster["headGroupSpec"]} | {g["groupName"]: g for g in cluster["workerGroupSpecs"]}


def pod_templates():
    return {name: group["template"] for name, group in ray_groups().items()} | {
        "control-plane": spec_of("Deployment")["template"],
        "submitter": spec_of("RayJob")["submitterPodTemplate"],
    }


def container_of(pod):
    [container] = pod_templates()[pod]["spec"]["containers"]
    return container


def documented(start):
    """Returns the manual's one command that starts so."""
    [line] = re.findall(rf"^{start} .*", MANUAL.read_text().replace("\\\n", ""), re.MULTILINE)
    return line


def dockerfile():
    """Returns pairs such as ("WORKDIR", "/opt/paceline")."""
    lines = (ROOT / "deploy" / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    return [tuple(line.split(" ", 1)) for line in lines if line and not line.startswith("#")]


def image_variables():
    pairs = (pair for word, rest in dockerfile() if word == "ENV" for pair in shlex.split(rest))
    return dict(pair.split("=", 1) for pair in pairs)


def write_project(folder):
    """Its packages have the names of Paceline's folders. `own.py:from_the_project` gives 7 by all three."""
    modules = {
        "protocol/__init__.py": "ONE = 1",
        "workers/__init__.py": "",
        "workers/rewards.py": "from protocol import ONE\nTHREE = ONE + 2",
        "services/__init__.py": "",
        "services/run.py": "from workers.rewards import THREE\nSEVEN = THREE + 4",
        "own.py": "from services.run import SEVEN\ndef from_the_project(completion): return SEVEN",
    }
    for name, text in modules.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
