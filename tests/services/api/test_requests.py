"""What the control plane accepts and refuses."""

import hashlib
import json
import socket
import subprocess
import sys

import pytest

from paceline.protocol.config.job_file import load_job
from paceline.protocol.errors import BadInput
from paceline.services.api.bodies import MAX_BODY_BYTES
from tests.services.api.servers import PACELINE, PATIENCE, TOKEN, UNCHECKED_JOB

JSON = {"Content-Type": "application/json"}


def refusal_to_serve(home, *options):
    done = subprocess.run(
        [*PACELINE, "serve", *options], cwd=home, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 2, done.stderr
    return done.stderr


def upload(server, content):
    digest = hashlib.sha256(content).hexdigest()
    assert server.client.put(f"/v1/files/{digest}", content=content).json()["bytes"] == len(content)
    return digest


@pytest.mark.parametrize(
    "changes",
    [
        {"stepz": "3"},
        {"steps": "0"},
        {"data": "rows.jsonl"},
        {"data": {}},
        {"rollout": {"min_p": "0.1"}, "optimizer": {"lr": "fast"}},
    ],
)
def test_an_invalid_job_gets_the_message_of_the_command_line(server, tmp_path, changes):
    file = tmp_path / "job.json"
    file.write_text(json.dumps(UNCHECKED_JOB | changes))
    with pytest.raises(BadInput) as refused:
        load_job(file)
    reply = server.client.post("/v1/jobs", json=UNCHECKED_JOB | changes)
    assert reply.status_code == 422
    assert f"{file}: {reply.json()['detail']}" == str(refused.value)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        pytest.param(json.dumps(UNCHECKED_JOB | {"output": "x"}), "output: the server", id="output"),
        pytest.param("", "not valid JSON", id="empty"),
        pytest.param(b'{"name": "\xff"}', "not valid JSON", id="not UTF-8"),
        pytest.param('{"\\ud800": 1}', "not valid JSON", id="half a character"),
        pytest.param('{"seed": ' + "9" * 5000 + "}", "not valid JSON", id="endless number"),
        pytest.param('{"seed": 1, "seed": 2}', "'seed' is given twice", id="repeated key"),
        pytest.param('{"optimizer": {"lr": NaN}}', "optimizer.lr: input should be a finite", id="NaN"),
        pytest.param("null", "keys and values", id="null"),
        pytest.param('{"data": ' + "[" * 20 + "]" * 20 + "}", "16 levels", id="deep"),
        pytest.param("[" * 200_000, "16 levels", id="bottomless"),
        pytest.param(json.dumps({"reward": [1] * 30_000}), "20,000 values", id="wide"),
    ],
)
def test_a_bad_body_is_refused_and_leaves_no_job(server, body, message):
    before = set(server.state.iterdir())
    reply = server.client.post("/v1/jobs", content=body, headers=JSON)
    assert reply.status_code == 422
    assert message in reply.json()["detail"]
    assert set(server.state.iterdir()) == before


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize(("size", "code"), [(MAX_BODY_BYTES, 422), (MAX_BODY_BYTES + 1, 413)])
def test_the_size_limit_holds_with_or_without_a_declared_length(server, is_chunked, size, code):
    body = b"{}".ljust(size)
    content = iter([body[:1000], body[1000:]]) if is_chunked else body
    assert server.client.post("/v1/jobs", content=content, headers=JSON).status_code == code


@pytest.mark.parametrize("given", [None, "Bearer", "Bearer wrong", f"Basic {TOKEN}", b"Bearer \xe9"])
def test_every_v1_route_needs_the_token(server, given):
    paths = server.client.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path] if path.startswith("/v1")]
    assert len(routes) >= 20
    for method, path in routes:
        request = server.client.build_request(method, path, headers={"Authorization": given or ""})
        if given is None:
            del request.headers["Authorization"]
        reply = server.client.send(request)
        assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer")
        assert TOKEN not in reply.text


def test_health_needs_no_token_and_a_token_allows_any_host_name(server):
    for path in ("/healthz", "/readyz"):
        assert server.client.get(path, headers={"Authorization": ""}).json() == {"status": "ok"}
    assert server.client.get("/v1/jobs", headers={"Host": "paceline.example"}).status_code == 200


def test_the_schema_is_typed_and_no_page_needs_a_cdn(server):
    schema = server.client.get("/openapi.json").json()
    request = schema["components"]["schemas"]["JobRequest"]
    assert request["required"] == ["model", "data"]
    assert "output" not in request["properties"]
    assert "HTTPValidationError" not in schema["components"]["schemas"]
    for operation in (operation for path in schema["paths"].values() for operation in path.values()):
        for reply in operation["responses"].values():
            assert all("$ref" in v["schema"] for kind, v in reply["content"].items() if kind.endswith("json"))
    assert [server.client.get(page).status_code for page in ("/docs", "/redoc")] == [404, 404]


@pytest.mark.parametrize("job_id", ["xyz", "%2e%2e", "..%2fstate", "%00", "a" * 5000, "' OR 1 --"], ids=len)
def test_an_id_is_only_ever_a_key(server, job_id):
    for path in (f"/v1/jobs/{job_id}", f"/v1/jobs/{job_id}/metrics"):
        assert server.client.get(path).status_code == 404


def test_a_damaged_record_is_named(held):
    job_id = held.submit(UNCHECKED_JOB)
    (held.state / job_id / "metrics.jsonl").write_text("{\n")
    reply = held.client.get(f"/v1/jobs/{job_id}/metrics")
    assert reply.status_code == 500
    assert "metrics.jsonl, at byte 0, is damaged" in reply.json()["detail"]


def test_an_idempotency_key_gives_one_job(held):
    def post(job):
        return held.client.post("/v1/jobs", json=job, headers={"Idempotency-Key": "once"})

    first, again, other = (
        post(UNCHECKED_JOB),
        post(UNCHECKED_JOB | {"seed": 0}),
        post(UNCHECKED_JOB | {"seed": 1}),
    )
    assert [reply.status_code for reply in (first, again, other)] == [201, 200, 409]
    assert first.json()["id"] == again.json()["id"] == held.ids()[0]


def test_lists_are_filtered_and_paged_and_new_jobs_shift_no_page(held):
    ids = [held.submit(UNCHECKED_JOB | {"name": f"Paged_{number}"}) for number in range(5)][::-1]
    held.command(ids[1], "cancel")
    first = held.client.get("/v1/jobs", params={"name": "paged_", "limit": 3}).json()
    held.submit(UNCHECKED_JOB | {"name": "paged_late"})
    assert ([job["id"] for job in first["jobs"]], first["total"]) == (ids[:3], 5)
    assert held.ids(name="paged_", cursor=first["next"]) == ids[3:]
    assert held.ids(name="paged_", state=["cancelled", "failed"]) == [ids[1]]
    assert held.ids(name="%") == []


@pytest.mark.parametrize(
    ("commands", "codes", "state"),
    [
        ("pause pause resume", [202, 202, 202], "queued"),
        ("checkpoint", [409], "queued"),
        ("cancel cancel pause checkpoint", [202, 202, 409, 409], "cancelled"),
        ("pause cancel resume", [202, 202, 202], "queued"),
    ],
)
def test_commands_to_a_job_that_waits_for_its_turn(held, commands, codes, state):
    job_id = held.submit(UNCHECKED_JOB)
    assert [held.client.post(f"/v1/jobs/{job_id}/{name}").status_code for name in commands.split()] == codes
    assert held.get(job_id)["state"] == state


@pytest.mark.parametrize("is_chunked", [False, True])
def test_an_upload_past_the_limit_or_with_another_digest_leaves_nothing(held, is_chunked):
    before = set((held.state / "uploads").iterdir())
    for size, code in ((2**20 + 1, 413), (2**20, 422)):
        content = iter([b"x" * size]) if is_chunked else b"x" * size
        assert held.client.put(f"/v1/files/{'0' * 64}", content=content).status_code == code
    assert set((held.state / "uploads").iterdir()) == before


def test_a_command_takes_no_large_body(held):
    assert held.client.post("/v1/jobs/any/pause", content=b" " * (MAX_BODY_BYTES + 1)).status_code == 413


@pytest.mark.parametrize(
    "names", [["../job.yaml"], ["/tmp/x"], ["a/../../x"], [""], ["a\0"], ["a" * 256], ["a", "a/b"]]
)
def test_no_shipped_file_lands_outside_its_folder(held, names):
    files, before = dict.fromkeys(names, upload(held, b"text")), set(held.state.iterdir())
    assert held.client.post("/v1/jobs", json=UNCHECKED_JOB | {"files": files}).status_code == 422
    assert set(held.state.iterdir()) == before


def test_a_file_that_was_never_uploaded_is_named(held):
    before = set(held.state.iterdir())
    for path in ("/v1/jobs", "/v1/jobs/validate"):
        reply = held.client.post(path, json=UNCHECKED_JOB | {"files": {"rows.jsonl": "1" * 64}})
        assert (reply.status_code, "'rows.jsonl' is not uploaded" in reply.text) == (422, True)
    assert set(held.state.iterdir()) == before


def test_a_second_server_needs_its_own_port_and_state(server):
    port = str(server.client.base_url.port)
    assert "cannot listen" in refusal_to_serve(server.home, "--port", port, "--state", "other")
    assert "another server" in refusal_to_serve(server.home, "--port", "0", "--state", "state")


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Host": "rebound.example"},
        {"Host": "rebound.example:8700", "Origin": "http://rebound.example:8700"},
        {"Host": "127.0.0.1.rebound.example"},
    ],
)
def test_a_foreign_page_can_neither_submit_nor_read(held, headers):
    before = held.ids()
    assert held.client.post("/v1/jobs", json=UNCHECKED_JOB, headers=headers).status_code == 403
    assert held.client.get("/v1/jobs", headers=headers).status_code == 403
    assert held.client.post("/v1/jobs/any/cancel", headers=headers).status_code == 403
    assert held.ids() == before


def test_a_form_cannot_submit(held):
    headers = {"Content-Type": "text/plain"}
    assert held.client.post("/v1/jobs", content=json.dumps(UNCHECKED_JOB), headers=headers).status_code == 415


@pytest.mark.parametrize("host", ["localhost", "localhost:8700", "127.0.0.1:8700", "[::1]:8700"])
def test_the_servers_own_origin_is_served(held, host):
    reply = held.client.get("/v1/jobs", headers={"Host": host, "Origin": f"http://{host}"})
    assert reply.status_code == 200


def test_an_address_beyond_loopback_cannot_go_without_a_token(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:  # So that a broken check still opens no port.
        port = str(taken.getsockname()[1])
        refusal = refusal_to_serve(tmp_path, "--no-token", "--host", "0.0.0.0", "--port", port)
    assert "would let anyone who reaches it run code" in refusal
    assert not list(tmp_path.iterdir())


def test_the_server_imports_no_model_library():
    script = "import sys, paceline.services.api.server, paceline.services.api.app"
    script += "; print({'torch', 'transformers', 'vllm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_an_option_in_the_wrong_place_is_refused_not_ignored(held):
    job = f"/v1/jobs/{held.submit(UNCHECKED_JOB)}"
    reply = held.client.get(f"{job}/metrics?cursor=3")
    assert (reply.status_code, "this route takes after" in reply.json()["detail"]) == (422, True)
    assert held.client.post(f"{job}/cancel", json={"force": True}).status_code == 422
    assert held.client.post(f"{job}/cancel?force=true", json={}).json()["state"] == "cancelled"
