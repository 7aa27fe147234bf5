"""Sampled replies, as OpenAI's chat completions, their streamed form, and vLLM's ids."""

import json
import time
import uuid
from collections.abc import Iterator
from typing import Any

from paceline.protocol.reasoning import END_THINK, THINK
from paceline.services.controller.rollout.gateway.recorder import Sampled
from paceline.services.controller.rollout.gateway.requests import ChatRequest
from paceline.services.data.chat.replies import Reply
from paceline.services.data.chat.template import call_id

Json = dict[str, Any]
_IDS_PER_TURN = 100  # Each call of a tool in an episode has its own id.


def chat_completion(request: ChatRequest, choices: list[Sampled], model: str, tokenizer: Any) -> Json:
    completion: Json = {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [],
        "usage": _usage(choices),
    }
    for index, sampled in enumerate(choices):
        choice = {
            "index": index,
            "message": _message(sampled),
            "logprobs": None,
            "finish_reason": sampled.finish_reason,
        }
        if request.logprobs:
            choice["logprobs"] = _logprobs(
                sampled, [tokenizer.decode([token]) for token in sampled.completion.ids]
            )
        if request.return_token_ids:
            choice["token_ids"] = sampled.completion.ids
        completion["choices"].append(choice)
    if request.return_token_ids:
        completion["prompt_token_ids"] = choices[0].context.all_ids()
    return completion


def as_events(completion: Json, *, with_usage: bool) -> str:
    """The reply is whole before its first event, so that a caller gets all of it or none."""
    events = (f"data: {json.dumps(chunk)}\n\n" for chunk in _chunks(completion, with_usage))
    return "".join(events) + "data: [DONE]\n\n"


def generated_ids(choices: list[Sampled]) -> Json:
    return {
        "request_id": uuid.uuid4().hex,
        "choices": [
            {
                "index": index,
                "token_ids": sampled.completion.ids,
                "logprobs": _logprobs(sampled, [f"token_id:{token}" for token in sampled.completion.ids]),
                "finish_reason": sampled.finish_reason,
            }
            for index, sampled in enumerate(choices)
        ],
        "usage": _usage(choices),
    }


def reasoning_content(reply: Reply) -> str:
    in_tags = reply.text.removesuffix(reply.answer or "").strip()
    return in_tags.removeprefix(THINK).removesuffix(END_THINK).strip()


def tool_call_id(sampled: Sampled, place: int) -> str:
    return call_id((sampled.request + sampled.choice) * _IDS_PER_TURN + place)


def _message(sampled: Sampled) -> Json:
    reply = sampled.reply
    answer = reply.answer or ""
    message: Json = {"role": "assistant", "content": answer if answer or not reply.calls else None}
    if reasoning := reasoning_content(reply):
        message["reasoning_content"] = reasoning
    if reply.calls:
        message["tool_calls"] = [
            {
                "id": tool_call_id(sampled, place),
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for place, call in enumerate(reply.calls)
        ]
    return message


def _logprobs(sampled: Sampled, tokens: list[str]) -> Json:
    return {
        "content": [
            {"token": token, "logprob": logprob, "bytes": list(token.encode()), "top_logprobs": []}
            for token, logprob in zip(tokens, sampled.completion.logprobs, strict=True)
        ]
    }


def _usage(choices: list[Sampled]) -> Json:
    prompt, sampled = choices[0].context.length, sum(len(each.completion.ids) for each in choices)
    return {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}


def _chunks(completion: Json, with_usage: bool) -> Iterator[Json]:
    head = {key: completion[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    first = {key: completion[key] for key in ("prompt_token_ids",) if key in completion}
    for choice in completion["choices"]:
        delta = dict(choice["message"])
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
        written = {key: value for key, value in choice.items() if key != "message"}
        yield head | first | {"choices": [written | {"delta": delta, "finish_reason": None}]}
        ending = {"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]}
        yield head | {"choices": [ending]}
        first = {}
    if with_usage:
        yield head | {"choices": [], "usage": completion["usage"]}
