"""The agents that test_agents.py trains. They know nothing of Paceline."""

import json
import os
import subprocess
import time
import uuid
from contextlib import suppress
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import httpx
import openai

TOOLS = [{"type": "function", "function": {"name": "find"}}]


def _client(base_url, api_key):
    """Loading certificates would take longer than the episode."""
    return openai.OpenAI(base_url=base_url, api_key=api_key, http_client=httpx.Client(verify=False))


def look_up(base_url, api_key, model, prompt):
    """It streams, runs the tool itself, and leaves scoring to the job."""
    client, messages = _client(base_url, api_key), [{"role": "user", "content": prompt}]
    for _ in range(3):
        with client.chat.completions.stream(
            model=model, messages=messages, tools=TOOLS, max_tokens=12
        ) as stream:
            stream.until_done()
            message = stream.current_completion_snapshot.choices[0].message
        if not message.tool_calls:
            return
        messages.append(message.model_dump(include={"role", "content", "tool_calls"}))
        for call in message.tool_calls:
            key = json.loads(call.function.arguments).get("key") or " "
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(ord(key[0]) * 7 % 10)})


def compact_and_retry(base_url, api_key, model, prompt, folder):
    """It writes down the ids of each call whose reply it used."""
    client, used = _client(base_url, api_key), []

    def ask(*messages, is_used=True, **options):
        reply = client.chat.completions.create(
            model=model, messages=messages, max_tokens=8, extra_body={"return_token_ids": True}, **options
        )
        if is_used:
            used.extend((reply.prompt_token_ids, choice.token_ids) for choice in reply.choices)
        return {"role": "assistant", "content": reply.choices[0].message.content}

    def user(text):
        return {"role": "user", "content": text}

    history = [user(prompt)]
    history += [ask(*history, stop=list("aeiou")), user("more")]
    ask(*history, is_used=False)
    retry = {"x-stainless-retry-count": "1"}  # The SDK sends this after a reply is lost on its way.
    history += [ask(*history, extra_headers=retry), user("sum up")]
    compacted = [user(f"so far: {ask(*history)['content']}")]
    compacted += [ask(*compacted, n=2), user("end")]
    ask(*compacted)
    score = sum(sum(ids) for _, ids in used) / 1000
    Path(folder, f"{uuid.uuid4().hex}.calls").write_text(json.dumps([prompt, score, used]))
    return {"score": score, "calls": len(used)}


def varies_on_odd_rows(base_url, api_key, model, prompt, folder):
    """The episodes of an even row all get the same reward. Those of an odd one all differ."""
    client, messages = _client(base_url, api_key), [{"role": "user", "content": prompt}]
    for _ in range(2):
        reply = (
            client.chat.completions.create(model=model, messages=messages, max_tokens=4).choices[0].message
        )
        messages += [reply, {"role": "user", "content": "more"}]
    return int(prompt[-2]) % 2 * int(api_key[-8:], 16) / 16**8


def misbehave(base_url, api_key, model, prompt, folder):
    client, messages = _client(base_url, api_key), [{"role": "user", "content": prompt}]
    reply = client.chat.completions.create(model=model, messages=messages, max_tokens=4).choices[0].message
    if prompt in ("hangs", "crashes", "floods"):
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        for pid in (os.getpid(), child.pid):
            Path(folder, f"{pid}.pid").touch()
    if prompt == "hangs":
        time.sleep(600)
    if prompt == "crashes":
        os.abort()
    while prompt == "floods":
        body = json.dumps({"messages": messages, "max_tokens": 1}).encode()
        with suppress(HTTPError):
            urlopen(Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"}))
    if prompt == "borrows":
        _client(base_url, _dead_key(base_url, folder)).chat.completions.create(model=model, messages=messages)
    Path(folder, f"{api_key}.key").touch()
    return len(reply.content)


def _dead_key(base_url, folder):
    while True:
        for file in Path(folder).glob("*.key"):
            try:
                _client(base_url, file.stem).models.list()
            except openai.AuthenticationError:
                return file.stem
        time.sleep(0.1)
