"""The benchmark's tool, and an agent that offers it. It speaks plain HTTP, to count no SDK's time."""

import json
from http.client import HTTPConnection
from urllib.parse import urlsplit

OBSERVATION = " ".join(f"w{token}" for token in range(100, 132))
_SCHEMA = {"name": "look", "description": "Looks around.", "parameters": {"type": "object", "properties": {}}}


def look() -> str:
    """Looks around."""
    return OBSERVATION


def play(base_url: str, api_key: str, model: str, prompt: str, turns: int) -> None:
    url, messages = urlsplit(base_url), [{"role": "user", "content": prompt}]
    connection = HTTPConnection(url.netloc)
    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    for _ in range(turns):
        body = {"model": model, "messages": messages, "tools": [{"type": "function", "function": _SCHEMA}]}
        connection.request("POST", f"{url.path}/chat/completions", json.dumps(body).encode(), headers)
        reply = json.load(connection.getresponse())["choices"][0]["message"]
        if not reply.get("tool_calls"):
            return
        messages += [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": look()}]
