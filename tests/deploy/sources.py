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
    """The manual's one command that starts so."""
    [line] = re.findall(rf"^{start} .*", MANUAL.read_text().replace("\\\n", ""), re.MULTILINE)
    return line


def dockerfile():
    """Pairs such as ("WORKDIR", "/opt/paceline")."""
    lines = (ROOT / "deploy" / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    return [tuple(line.split(" ", 1)) for line in lines if line and not line.startswith("#")]


def image_variables():
    pairs = (pair for word, rest in dockerfile() if word == "ENV" for pair in shlex.split(rest))
    return dict(pair.split("=", 1) for pair in pairs)
