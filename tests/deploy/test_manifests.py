import functools
import gzip
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml

from paceline.protocol.config.job_file import load_job
from paceline.services.cluster.nodes import AUTOSCALER_NODES
from tests.deploy.sources import (
    MANUAL,
    ROOT,
    container_of,
    dockerfile,
    documented,
    manifests,
    pod_templates,
    ray_groups,
    spec_of,
)

KUBERNETES = "1.33"
NODES = ["head", "trainer", "rollout", "control-plane"]
PODS = [*NODES, "submitter"]


@functools.cache
def kuberay_schema(kind, version):
    packed = Path(__file__).with_name("kuberay_crds") / f"ray.io_{kind.lower()}s.yaml.gz"
    definition = yaml.load(
        gzip.decompress(packed.read_bytes()), getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    )
    [schema] = [each["schema"] for each in definition["spec"]["versions"] if each["name"] == version]
    return closed(schema["openAPIV3Schema"])


def closed(schema):
    """A CRD leaves its objects open, since the API server deals with unknown fields itself."""
    if "properties" in schema:
        schema.setdefault("additionalProperties", schema.get("x-kubernetes-preserve-unknown-fields", False))
    parts = (*schema.get("properties", {}).values(), schema.get("items"), schema.get("additionalProperties"))
    for part in parts:
        if isinstance(part, dict):
            closed(part)
    return schema


def validate(manifest):
    group, _, version = manifest["apiVersion"].rpartition("/")
    if group == "ray.io":
        jsonschema.Draft4Validator(kuberay_schema(manifest["kind"], version)).validate(manifest)
    else:
        kubernetes_validate.validate(manifest, KUBERNETES, strict=True)


def size(quantity):
    return int(quantity[:-2]) * {"Mi": 2**20, "Gi": 2**30}[quantity[-2:]]


def volume_at(pod, path):
    [name] = [mount["name"] for mount in container_of(pod)["volumeMounts"] if mount["mountPath"] == path]
    [volume] = [each for each in pod_templates()[pod]["spec"]["volumes"] if each["name"] == name]
    return volume


def labels_of(pod):
    kuberays = {"ray.io/cluster": "paceline", "ray.io/node-type": "head" if pod == "head" else "worker"}
    return pod_templates()[pod]["metadata"]["labels"] | (kuberays if pod in ray_groups() else {})


def selects(selector, labels):
    return selector.get("matchLabels", {}).items() <= labels.items()


def may_connect(to, port, *, pod=None, namespace=None):
    """The caller is a pod of ours with the labels `pod`, or in a namespace with the labels `namespace`."""
    policies = [each["spec"] for each in manifests() if each["kind"] == "NetworkPolicy"]
    applying = [policy for policy in policies if selects(policy["podSelector"], labels_of(to))]
    kind, labels = ("podSelector", pod) if namespace is None else ("namespaceSelector", namespace)
    return not applying or any(
        kind in peer and selects(peer[kind], labels)
        for policy in applying
        for rule in policy.get("ingress", ())
        if "ports" not in rule or {"port": port} in rule["ports"]
        for peer in rule["from"]
    )


def test_every_manifest_passes_its_schema():
    for manifest in manifests():
        validate(manifest)


@pytest.mark.parametrize("kind", ["Deployment", "RayCluster", "RayJob"])
def test_a_misspelt_field_would_not(kind):
    [manifest] = [each for each in manifests() if each["kind"] == kind]
    misspelt = yaml.safe_load(yaml.safe_dump(manifest).replace("runAsUser", "runAsUsr"))
    with pytest.raises((jsonschema.ValidationError, kubernetes_validate.ValidationError), match="runAsUsr"):
        validate(misspelt)


@pytest.mark.parametrize("pod", NODES)
def test_shared_memory_holds_the_object_store_within_the_pods_limit(pod):
    if pod in ray_groups():
        store = ray_groups()[pod]["rayStartParams"]["object-store-memory"]
    else:
        store = re.search(r"--object-store-memory=(\d+)", container_of(pod)["args"][0])[1]
    memory, limit = volume_at(pod, "/dev/shm")["emptyDir"], container_of(pod)["resources"]["limits"]["memory"]
    assert memory["medium"] == "Memory"
    assert int(store) < size(memory["sizeLimit"]) < size(limit)


@pytest.mark.parametrize("pod", NODES)
def test_every_node_has_the_shared_volume(pod):
    [claim] = [each for each in manifests() if each["kind"] == "PersistentVolumeClaim"]
    assert claim["spec"]["accessModes"] == ["ReadWriteMany"]
    assert volume_at(pod, "/shared")["persistentVolumeClaim"] == {"claimName": claim["metadata"]["name"]}


@pytest.mark.parametrize("pod", PODS)
def test_every_pod_runs_the_image_without_privileges(pod):
    spec, container = pod_templates()[pod]["spec"], container_of(pod)
    security = spec["securityContext"]
    assert container["image"] == container_of("control-plane")["image"] != "paceline"
    assert f"{security['runAsUser']}:{security['runAsGroup']}" == dict(dockerfile())["USER"]
    assert security["runAsNonRoot"] and security["runAsUser"] != 0
    assert security["seccompProfile"] == {"type": "RuntimeDefault"}
    assert container["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
    }
    assert spec["automountServiceAccountToken"] is False
    assert not spec.keys() & {"hostNetwork", "hostPID", "hostIPC"}
    assert not any("hostPath" in volume for volume in spec.get("volumes", ()))


@pytest.mark.parametrize("pod", ["head", "trainer", "rollout"])
def test_every_pod_of_a_job_has_time_to_save_it(pod):
    assert container_of(pod)["lifecycle"] == container_of("trainer")["lifecycle"]
    assert pod_templates()[pod]["spec"]["terminationGracePeriodSeconds"] >= 300


def test_tokens_come_from_the_secret_that_the_manual_makes():
    assert "Secret" not in {each["kind"] for each in manifests()}
    line = documented("kubectl -n paceline create secret generic paceline-tokens")
    name = re.search(r"generic (\S+)", line)[1]
    assert spec_of("RayCluster")["authOptions"] == {"mode": "token", "secretName": name}
    variables = {each["name"]: each for each in container_of("control-plane")["env"]}
    for variable, key in (("RAY_AUTH_TOKEN", "auth_token"), ("PACELINE_TOKEN", "paceline_token")):
        assert variables[variable]["valueFrom"] == {"secretKeyRef": {"name": name, "key": key}}
        assert f"--from-literal={key}=" in line


def test_jobs_and_the_server_get_the_secrets_that_the_manual_stores():
    name = re.search(r"secret generic (\S+-job-secrets)", MANUAL.read_text())[1]
    for pod in ("head", "control-plane"):
        assert container_of(pod)["envFrom"] == [{"secretRef": {"name": name, "optional": True}}]


def test_the_head_declares_the_worker_groups_which_take_whole_nodes():
    [declared] = [each["value"] for each in container_of("head")["env"] if each["name"] == AUTOSCALER_NODES]
    limits = {pod: container_of(pod)["resources"]["limits"] for pod in ("trainer", "rollout")}
    assert json.loads(declared) == [
        {"CPU": int(own["cpu"]), "GPU": 8, pod: 1, "count": ray_groups()[pod]["replicas"]}
        for pod, own in limits.items()
    ]
    assert {own["nvidia.com/gpu"] for own in limits.values()} == {"8"}


def test_the_image_has_what_rdma_and_s3_need():
    words = {word for kind, rest in dockerfile() if kind == "RUN" for word in rest.split()}
    assert {"libibverbs1", "ibverbs-providers", "s3"} <= words


def test_the_parts_name_each_other():
    [cluster] = [each["metadata"]["name"] for each in manifests() if each["kind"] == "RayCluster"]
    server, service = container_of("control-plane"), spec_of("Service")
    assert spec_of("RayJob")["clusterSelector"] == {"ray.io/cluster": cluster}
    assert {"name": "RAY_ADDRESS", "value": f"{cluster}-head-svc:6379"} in server["env"]
    assert f"\nray=={spec_of('RayCluster')['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()
    assert [pod for pod in PODS if service["selector"].items() <= labels_of(pod).items()] == ["control-plane"]
    [port] = server["ports"]
    assert f"--port {port['containerPort']} " in server["args"][0]
    probes = [server[probe]["httpGet"] for probe in ("startupProbe", "readinessProbe", "livenessProbe")]
    assert {service["ports"][0]["targetPort"], *(probe["port"] for probe in probes)} == {port["name"]}
    pools = load_job(ROOT / "deploy" / "ray-job" / "job.yaml").pools
    assert {"head", pools.trainer, pools.rollout} == ray_groups().keys()


def test_two_servers_never_run_at_once():
    assert (spec_of("Deployment")["replicas"], spec_of("Deployment")["strategy"]) == (1, {"type": "Recreate"})


def test_the_policies_let_in_only_what_the_manual_lists():
    def reach(**source):
        return {(to, port) for to in PODS for port in ports if may_connect(to, port, **source)}

    ports = (6379, 8265, 8700, 10001, 40000)
    for node in NODES:
        assert reach(pod=labels_of(node)) == {(to, port) for to in NODES for port in ports}
    assert reach(pod=labels_of("submitter")) == {("head", 8265)}
    assert reach(namespace={"paceline/kuberay-operator": "true"}) == {("head", 8265)}
    assert reach(namespace={"paceline/client": "true"}) == {("control-plane", 8700)}
    assert reach(pod={}) == reach(namespace={}) == set()


def test_the_recipe_moves_a_changed_file_aside_and_leaves_an_equal_one_alone(tmp_path):
    recipe, shared = ROOT / "deploy" / "ray-job", tmp_path / "shared"
    (tmp_path / "paceline").symlink_to(shutil.which("true"))
    environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    shutil.copytree(recipe, shared)
    (shared / "reward.py").write_text("# edited in place")
    written_at = (shared / "job.yaml").stat().st_mtime_ns
    subprocess.run(["bash", "run.sh", shared], cwd=recipe, env=environment, check=True)
    assert (shared / "reward.py").read_text() == (recipe / "reward.py").read_text()
    assert [path.read_text() for path in shared.glob(".replaced/*/*")] == ["# edited in place"]
    assert (shared / "job.yaml").stat().st_mtime_ns == written_at
