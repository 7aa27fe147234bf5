"""OpenAI's SDK calls the real gateway over HTTP, under Qwen3's template, and a scripted model replies."""

import asyncio
import json
from types import SimpleNamespace

import httpx
import numpy as np
import openai
import pydantic
import pytest

from paceline.protocol.config.job import JobSpec
from paceline.protocol.episodes import AgentResult, StepResult
from paceline.protocol.errors import JobFailed
from paceline.protocol.messages import Row, Sampling
from paceline.services.controller.rollout.episodes.hosts import InProcess
from paceline.services.controller.rollout.episodes.runner import EpisodeRunner
from paceline.services.controller.rollout.episodes.scripted import ScriptedModel, local_runner
from paceline.services.controller.rollout.gateway.app import MAX_BODY_BYTES, GatewaySetup
from paceline.services.controller.rollout.gateway.server import LOOPBACK, Gateway
from paceline.services.controller.rollout.gateway.session import MAX_OPEN_REQUESTS
from paceline.services.data.chat.observations import ObservationEncoder
from paceline.services.data.order import Draw
from paceline.services.data.prompt_set import Prompt
from tests.services.data.chat.templates import chat_of, ids_of

END = "<|im_end|>"
CALL = '<think>\nHm.\n</think>\n\n<tool_call>\n{"name":"double","arguments":{"n":21}}\n</tool_call>'
TOOLS = [{"type": "function", "function": {"name": "double", "parameters": {"type": "object"}}}]
RETRY = {"x-stainless-retry-count": "1"}
CHAT = chat_of("qwen3")
HANGS_OR_ASKS = """
import json, time
from urllib.request import Request, urlopen

def agent(base_url, api_key, messages, prompt):
    if prompt == "hang":
        time.sleep(600)
    body = json.dumps({"messages": messages}).encode()
    urlopen(Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"}))
    time.sleep(0.3)
    return 1
"""


def user(text):
    return {"role": "user", "content": text}


class AgentHost:
    """It runs the agent as a task, where a job would give it a process."""

    ip = LOOPBACK

    def __init__(self, agent):
        self._agent = agent

    async def node_ip(self):
        return self.ip

    async def play(self, start):
        http = httpx.AsyncClient(verify=False)  # Loading certificates would take most of each test.
        async with openai.AsyncOpenAI(
            base_url=start.base_url, api_key=start.api_key, max_retries=0, http_client=http
        ) as client:

            async def ask(*messages, **options):
                return await client.chat.completions.create(model="any", messages=messages, **options)

            http.headers["authorization"] = f"Bearer {start.api_key}"
            http.base_url = start.base_url.removesuffix("/v1")
            try:
                return AgentResult(score=await self._agent(SimpleNamespace(ask=ask, sdk=client, http=http)))
            except (openai.BadRequestError, openai.LengthFinishReasonError) as error:
                return AgentResult(error=str(error), has_raised=True)
            except TimeoutError:
                return AgentResult(error="it hung")

    async def end(self, episode):
        return StepResult()


class Model(ScriptedModel):
    """It gives the replies in order, and the last again and again."""

    def __init__(self, *replies):
        super().__init__(self._next)
        self.replies, self.turns, self.may_reply = list(replies), [], asyncio.Event()
        self.may_reply.set()
        self.sizes, self.is_asked = [], asyncio.Event()

    async def generate(self, request, on_group, affinity):
        self.sizes.append(len(request.groups))
        self.is_asked.set()
        await self.may_reply.wait()
        for turn in request.groups:
            choices = []
            for seed in turn.seeds:  # Each gets a reply of its own.
                alone = request.model_copy(update={"groups": [turn.model_copy(update={"seeds": [seed]})]})
                await super().generate(alone, lambda _, own, into=choices: into.extend(own), affinity)
            on_group(turn.key, choices)

    def _next(self, turn):
        self.turns.append(turn)
        reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        return ids_of(CHAT.tokenizer, reply + END) if isinstance(reply, str) else reply


def play(agent, model, episodes=1, deterministic=False, **limits):
    rollout = {"agent": "agent.py:agent", **limits}
    job = JobSpec(model="m", data={"train": "rows.jsonl"}, rollout=rollout, deterministic=deterministic)
    sampling, played = Sampling(max_new_tokens=job.rollout.max_new_tokens, temperature=1), []

    async def run():
        gateway, encoder = Gateway(), ObservationEncoder(CHAT, [], has_environment=True)
        await gateway.start(GatewaySetup(CHAT, job.model, len(CHAT.tokenizer)))
        runner = EpisodeRunner(job, encoder, InProcess(AgentHost(agent)), InProcess(gateway), model)
        prompt, draw = Prompt(Row(prompt="Go."), np.arange(10)), Draw(0, 0, list(range(episodes)))
        try:
            async with asyncio.timeout(60):
                await runner.generate([prompt], [draw], sampling, lambda key, group: played.extend(group))
        finally:
            await gateway.stop()

    asyncio.run(run())
    return played if episodes > 1 else played[0]


def trained(trajectory):
    return [CHAT.tokenizer.decode(branch.ids[branch.loss_mask]) for branch in trajectory.branches]


def whole(branch):
    return branch.prompt_ids + branch.ids.tolist()


@pytest.mark.parametrize("streams", [False, True])
def test_a_tool_loop_is_one_branch_of_the_ids_as_sampled(streams):
    async def agent(api):
        messages = [user("Double 21.")]

        async def ask():
            if not streams:
                return await api.ask(*messages, tools=TOOLS)
            options = {"model": "any", "tools": TOOLS, "stream_options": {"include_usage": True}}
            async with api.sdk.chat.completions.stream(messages=messages, **options) as stream:
                return await stream.get_final_completion()

        first = await ask()
        ((call,), choice) = first.choices[0].message.tool_calls, first.choices[0]
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        assert (call.function.name, json.loads(call.function.arguments)) == ("double", {"n": 21})
        assert choice.message.reasoning_content == "Hm."
        assert first.usage.completion_tokens == len(ids_of(CHAT.tokenizer, CALL + END))
        messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": f"42{END}"}]
        assert (await ask()).choices[0].message.content == "42"
        return 1.0

    trajectory = play(agent, model := Model(CALL, "42"), max_new_tokens=2000)
    (branch,), episode = trajectory.branches, trajectory.episode
    assert trained(trajectory) == [f"{CALL}{END}42{END}"]  # The template would write the call otherwise.
    assert whole(branch) == list(model.turns[1].prompt_ids) + ids_of(CHAT.tokenizer, f"42{END}")
    assert "<tool_response>\n42< |im_end|>\n" in CHAT.tokenizer.decode(branch.ids[~branch.loss_mask])
    assert [(call.parent, call.branch) for call in episode.calls] == [(None, 0), (0, 0)]
    assert [turn["role"] for turn in episode.turns] == ["assistant", "tool", "assistant"]
    assert (episode.own_reward().total, episode.answer, trajectory.truncated) == (1.0, "42", False)


def test_rewriting_history_starts_a_branch_and_each_reply_is_trained_once():
    async def agent(api):
        said = [{"role": "assistant", "content": text} for text in "abc"]
        await api.ask(user("1"))
        await api.ask(user("1"), said[0], user("2"))
        await api.ask(user("1"), said[0], user("2"), said[1], user("3"))
        await api.ask(user("1"), said[0], user("another"))  # It goes back.
        await api.ask(user("1"), said[0] | {"content": "edited"}, user("2"))
        await api.ask(user("1"), said[0], user("2"), tools=TOOLS)  # Tools change the system prompt.
        await api.ask(user("summary"), said[2] | {"content": "Begun:"})

    trajectory = play(agent, model := Model(*"abcdefg"), max_new_tokens=2000)
    assert trained(trajectory) == [f"a{END}b{END}c{END}", *(f"{each}{END}" for each in "defg")]
    calls = trajectory.episode.calls
    assert [call.parent for call in calls] == [None, 0, 1, 0, None, None, None]
    for call, turn in zip(calls, model.turns, strict=True):
        assert whole(trajectory.branches[call.branch])[: call.prompt_tokens] == list(turn.prompt_ids)
    assert CHAT.tokenizer.decode(list(model.turns[-1].prompt_ids)).endswith("Begun:")
    assert trajectory.episode.own_reward().abstains


@pytest.mark.parametrize("headers", [{}, RETRY])
def test_a_reply_is_dropped_if_the_agent_hung_up_and_its_retry_drops_no_other(headers):
    model = Model("vote", "lost", "kept")

    async def agent(api):
        await api.ask(user("1"))
        model.may_reply.clear()
        model.is_asked.clear()
        asking = asyncio.create_task(api.ask(user("1")))
        await model.is_asked.wait()
        asking.cancel()  # It hangs up, as after a timeout.
        await asyncio.wait([asking])
        await api.sdk.models.list()  # By its reply, the gateway has seen that.
        model.may_reply.set()
        await api.ask(user("1"), extra_headers=headers)

    assert trained(play(agent, model)) == [f"vote{END}", f"kept{END}"]


def test_a_retry_by_the_sdk_drops_the_replies_to_one_request():
    async def agent(api):
        for headers in ({}, {}, RETRY):
            assert len((await api.ask(user("1"), n=2, extra_headers=headers)).choices) == 2
        await api.ask(user("Its first attempt never came."), extra_headers=RETRY)

    trajectory = play(agent, model := Model(*"abcdefg"))
    assert trained(trajectory) == [f"{each}{END}" for each in "abefg"]
    assert [call.branch for call in trajectory.episode.calls] == [0, 1, None, None, 2, 3, 4]
    assert len({seed for turn in model.turns for seed in turn.seeds}) == 7


def test_the_retry_of_a_refused_request_drops_nothing():
    model, votes = Model("a"), MAX_OPEN_REQUESTS + 3

    async def agent(api):
        async def vote():
            try:
                await api.ask(user("1"))
            except openai.RateLimitError:
                refused.append(True)
                if len(refused) == 3:
                    model.may_reply.set()

        refused = []
        model.may_reply.clear()
        await asyncio.gather(*(vote() for _ in range(votes)))
        for _ in refused:
            await api.ask(user("1"), extra_headers=RETRY)

    assert len(play(agent, model, max_turns=votes).branches) == votes


@pytest.mark.parametrize("winner", range(3))
def test_votes_are_trained_whichever_the_agent_goes_on_from(winner):
    async def agent(api):
        votes = [(await api.ask(user("1"))).choices[0].message for _ in range(3)]
        await api.ask(user("1"), votes[winner], user("Why?"))

    expected = [f"{each}{END}" for each in "abc"]
    expected[winner] += f"d{END}"
    assert trained(play(agent, Model(*"abcd"))) == expected


def test_a_fresh_attempt_at_the_same_prompt_is_trained_and_is_the_reply_that_is_scored():
    async def agent(api):
        plan = (await api.ask(user("Solve."))).choices[0].message
        await api.ask(user("Solve."), plan, user("Go on."))
        await api.ask(user("Solve."))

    trajectory = play(agent, Model("plan", "wrong", "right"))
    assert trained(trajectory) == [f"plan{END}wrong{END}", f"right{END}"]
    assert trajectory.episode.answer == "right"


def test_replies_that_differ_only_in_their_reasoning_are_told_apart():
    async def agent(api):
        for choice in (await api.ask(user("1"), tools=TOOLS, n=2)).choices:
            (call,) = choice.message.tool_calls
            result = {"role": "tool", "tool_call_id": call.id, "content": "42"}
            await api.ask(
                user("1"), {"role": "assistant", "tool_calls": [call.to_dict()]}, result, tools=TOOLS
            )
        replies = [choice.message.to_dict() for choice in (await api.ask(user("2"), n=2)).choices]
        for reply in (*replies, replies[0] | {"reasoning_content": "Edited."}):
            await api.ask(user("2"), reply, user("Go on."))

    answers = [f"<think>\n{thought}\n</think>\n\nYes." for thought in ("One.", "Two.")]
    model = Model(CALL, CALL.replace("Hm.", "Ah."), "a", "b", *answers, "c")
    calls = play(agent, model, max_turns=9, max_new_tokens=2000).episode.calls
    assert [call.parent for call in calls] == [None, None, 0, 1, None, None, 4, 5, None]


def test_options_are_honoured_or_ignored_as_the_manual_says():
    stopped = ids_of(CHAT.tokenizer, "Act.\nSeen:")

    async def agent(api):
        (card,) = (await api.sdk.models.list()).data
        assert (card.id, card.max_model_len) == ("m", 10 + 900)
        extras = {
            "return_token_ids": True,
            "guided_regex": "a",
            "chat_template_kwargs": {"enable_thinking": False},
        }
        first = await api.ask(user("1"), stop="\nSeen:", logprobs=True, temperature=0, extra_body=extras)
        (choice,) = first.choices
        assert (choice.message.content, choice.finish_reason, choice.token_ids) == ("Act.", "stop", stopped)
        assert first.prompt_token_ids == list(model.turns[0].prompt_ids)
        assert model.turns[0].stop == ("\nSeen:",)
        assert CHAT.tokenizer.decode(first.prompt_token_ids).endswith("</think>\n\n")
        assert "".join(each.token for each in choice.logprobs.content) == "Act.\nSeen:"
        await api.ask(user("1"), choice.message, user([{"type": "text", "text": "2"}]), extra_body=extras)
        malformed = (await api.ask(user("3"), tools=TOOLS)).choices[0].message
        assert (malformed.content, malformed.tool_calls) == ("<tool_call>{</tool_call>", None)
        assert (await api.ask(user("4"), max_tokens=10**6)).usage.completion_tokens == 30
        short = (await api.ask(user("5"), max_completion_tokens=2)).choices[0]
        assert (short.message.content, short.finish_reason) == ("xx", "length")

    model = Model(stopped, "b", "<tool_call>{</tool_call>", "x" * 99)
    trajectory = play(agent, model, max_turn_tokens=30, max_new_tokens=900)
    first = trajectory.branches[0]
    assert trained(trajectory)[0] == f"Act.\nSeen:b{END}"
    assert CHAT.tokenizer.decode(first.ids[~first.loss_mask]).startswith(END)  # The model did not write it.
    assert not trajectory.truncated  # The agent itself kept the last reply short.
    assert trajectory.episode.warnings == {"the agent's guided_regex is ignored"}


def test_a_forced_call_is_an_opening_that_is_not_trained():
    tools = [*TOOLS, {"type": "function", "function": {"name": "halve"}}]
    named = {"type": "function", "function": {"name": "halve"}}

    async def agent(api):
        messages = [user("21")]
        subset = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
        for choice, name in (("required", "double"), (named, "halve"), (subset, "halve")):
            reply = await api.ask(*messages, tools=tools, tool_choice=choice, parallel_tool_calls=False)
            (call,) = (message := reply.choices[0].message).tool_calls
            assert (message.content, call.function.name, call.function.arguments) == (None, name, '{"n": 21}')
            messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "42"}]
        for wrong in (
            {"tool_choice": "required"},
            {"tool_choice": named, "tools": TOOLS},
            {"functions": [{}]},
        ):
            with pytest.raises(openai.BadRequestError, match=next(iter(wrong))):
                await api.ask(user("?"), **wrong)

    rest = '"n": 21}}\n</tool_call>'
    replies = [f'double", "arguments": {{{rest}', f'{rest}\n<tool_call>{{"name": "double"}}</tool_call>']
    trajectory = play(agent, model := Model(*replies), max_new_tokens=2000)
    assert trajectory.episode.error is None
    assert trained(trajectory) == [END.join([*replies, replies[1]]) + END]
    first, second, _ = (CHAT.tokenizer.decode(list(turn.prompt_ids)) for turn in model.turns)
    assert first.endswith('assistant\n<think>\n\n</think>\n\n<tool_call>\n{"name": "')
    assert second.startswith(first + replies[0])
    assert second.endswith('{"name": "halve", "arguments": {')
    assert ["tool_choice" in each for each in trajectory.episode.warnings] == [True]


def test_a_response_format_is_shown_once_and_opens_a_reply_that_may_only_be_json():
    class Sum(pydantic.BaseModel):
        total: int

    async def agent(api):
        async def parse(*messages, thinks=False, **options):
            options["extra_body"] = {"chat_template_kwargs": {"enable_thinking": thinks}}
            reply = await api.sdk.chat.completions.parse(
                model="any", messages=messages, response_format=Sum, **options
            )
            assert reply.choices[0].message.parsed == Sum(total=42)
            return {"role": "assistant", "content": reply.choices[0].message.content}

        await parse(user("1"), await parse(user("1")), user("2"))
        await parse(user("3"), thinks=True)
        await parse(user("4"), tools=[openai.pydantic_function_tool(Sum)])

    rest = 'total": 42}'
    model = Model(rest, rest, f'<think>\nHm.\n</think>\n\n{{"{rest}', f'{{"{rest}')
    trajectory = play(agent, model, max_new_tokens=2000)
    assert (trajectory.episode.error, trained(trajectory)[0]) == (None, 2 * (rest + END))
    prompts = [CHAT.tokenizer.decode(list(turn.prompt_ids)) for turn in model.turns]
    assert [prompt.count('this schema:\n{"properties": {"total"') for prompt in prompts] == [1] * 4
    assert [prompt.endswith('{"') for prompt in prompts] == [True, True, False, False]


def test_ids_in_and_out_extend_by_their_prefix():
    async def agent(api):
        async def generate(ids, **params):
            body = {"token_ids": ids, "sampling_params": {"logprobs": 1, **params}}
            return await api.http.post("/inference/v1/generate", json=body)

        (choice,) = (await generate([1, 2], stop_token_ids=[6])).json()["choices"]
        assert (choice["token_ids"], choice["finish_reason"]) == ([5, 6], "stop")
        assert [each["token"] for each in choice["logprobs"]["content"]] == ["token_id:5", "token_id:6"]
        await generate([1, 2, 5, 6, 3], max_tokens=1)
        await generate([1, 2, 5, 3])
        assert [(await generate(ids)).status_code for ids in ([], [-1], [10**6])] == [400] * 3

    branches = play(agent, Model([5, 6, 7])).branches
    assert list(map(whole, branches)) == [[1, 2, 5, 6, 3, 5], [1, 2, 5, 3, 5, 6, 7]]
    assert branches[0].loss_mask.tolist() == [True, True, False, True]


def test_refusals_have_openais_shape_and_the_episode_goes_on():
    image = user([{"type": "image_url", "image_url": {"url": "x"}}])
    bodies = {
        "context_length_exceeded": [{"messages": [user("x" * 600)]}, {"messages": [user("x" * 10**6)]}],
        "invalid_value": [[], {"messages": []}, {"messages": [image]}, {"messages": [user("")], "n": 0}],
        "invalid_json": [b"{", b"[" * 10**5, rb'{"messages": [{"role": "user", "content": "\ud83d"}]}'],
        "request_too_large": [b" " * (MAX_BODY_BYTES + 1)],
        "max_turns_exceeded": [{"messages": [user("")], "n": 9}],
    }

    async def agent(api):
        for code, body in ((code, body) for code, each in bodies.items() for body in each):
            content = body if isinstance(body, bytes) else json.dumps(body)
            response = await api.http.post("/v1/chat/completions", content=content)
            error = response.json()["error"]
            assert (error["code"], error["type"]) == (code, "invalid_request_error"), error
            assert response.status_code == (413 if code == "request_too_large" else 400)
        with pytest.raises(openai.NotFoundError, match="serves only"):
            await api.sdk.responses.create(model="any", input="x")
        with pytest.raises(openai.AuthenticationError):
            await api.sdk.with_options(api_key="sk-guessed").models.list()
        await api.ask(user("short"))

    trajectory = play(agent, Model("a"))
    assert (trained(trajectory), trajectory.truncated) == ([f"a{END}"], False)


def test_refusals_say_what_is_wrong_and_an_episode_without_a_reply_is_reported():
    async def agent(api):
        for content, options, problem in (
            ("x" * 600, {}, r"resulted in \d+ tokens"),
            ("x" * 10**6, {}, r"resulted in at least \d+ tokens"),
            ([{"type": "image_url", "image_url": {"url": "x"}}], {}, "takes only text"),
            ("1", {"functions": [{"name": "double"}]}, "Use 'tools'"),
        ):
            with pytest.raises(openai.BadRequestError, match=problem):
                await api.ask(user(content), **options)

    (warning,) = play(agent, Model("a")).episode.warnings
    assert "trains nothing" in warning


def test_an_agent_that_loops_into_a_limit_is_truncated_and_penalized_without_an_error():
    async def agent(api):
        while True:
            await api.ask(user("Again."))

    trajectory = play(agent, Model("a"), max_turns=3)
    reward = trajectory.episode.own_reward()
    assert (len(trajectory.branches), trajectory.truncated) == (3, True)
    assert (reward.total, reward.is_at_fault, reward.error) == (None, True, None)


@pytest.mark.parametrize(("max_tokens", "is_failure"), [(None, False), (2, True)])
def test_raising_on_a_cut_reply_is_a_failure_only_if_the_agent_set_the_limit(max_tokens, is_failure):
    async def agent(api):
        await api.sdk.chat.completions.parse(model="any", messages=[user("1")], max_tokens=max_tokens)

    reward = play(agent, Model("x" * 99), max_turn_tokens=5).episode.own_reward()
    assert (reward.total, reward.is_at_fault, reward.error is not None) == (None, True, is_failure)


def test_a_hang_after_a_refusal_is_a_failure():
    async def agent(api):
        await api.ask(user("1"))
        with pytest.raises(openai.BadRequestError):
            await api.ask(user("2"))
        raise TimeoutError

    assert play(agent, Model("a"), max_turns=1).episode.own_reward().error == "it hung"


def test_only_the_allowed_episodes_are_in_flight_and_none_waits_for_another():
    running, most, ended, others_have_ended = set(), [], [], asyncio.Event()

    async def agent(api):
        running.add(number := len(most))
        most.append(len(running))
        if number == 0:
            await others_have_ended.wait()
        await api.ask(user("1"))
        running.remove(number)
        ended.append(number)
        if len(ended) == 5:
            others_have_ended.set()

    assert len(play(agent, Model("a"), episodes=6, max_episodes=2)) == 6
    assert (max(most), ended[-1]) == (2, 0)


def test_a_deterministic_job_samples_in_rounds_however_slow_an_agent_is():
    delays = [0, 0.05, 0.1]

    async def agent(api):
        delay = delays.pop()
        for _ in range(2):
            await asyncio.sleep(delay)
            await api.ask(user("1"))

    play(agent, model := Model("a"), episodes=3, deterministic=True, max_episodes=2)
    assert model.sizes == [2, 2, 1, 1]


def test_waits_for_the_model_do_not_count_against_an_agents_time(tmp_path):
    """In a deterministic job, the agent that hangs holds up the other's turn until it is stopped."""
    (file := tmp_path / "agent.py").write_text(HANGS_OR_ASKS)
    rollout = {"agent": f"{file}:agent", "episode_seconds": 2}
    job = JobSpec(model="m", data={"train": "rows.jsonl"}, rollout=rollout, deterministic=True)
    prompts, episodes = [Prompt(Row(prompt=text), np.arange(10)) for text in ("hang", "ask")], {}

    async def run():
        encoder = ObservationEncoder(CHAT, [], has_environment=True)
        async with local_runner(job, encoder, len(CHAT.tokenizer), Model("a")) as runner:
            draws, sampling = [Draw(0, 0, [0]), Draw(0, 1, [1])], Sampling(max_new_tokens=99, temperature=1)
            await runner.generate(prompts, draws, sampling, episodes.__setitem__)

    asyncio.run(run())
    hung, waited = (episodes[key][0].episode for key in range(2))
    assert "no result within 2 s" in hung.error
    assert (waited.error, waited.own_reward().total) == (None, 1)


def test_a_flood_ends_its_episode_as_a_failure():
    async def agent(api):
        while True:
            await api.http.post("/v1/chat/completions", json={"messages": [user("Again.")]})

    trajectory = play(agent, Model("a"), max_turns=2)
    assert len(trajectory.episode.calls) == 2
    assert "flooded" in trajectory.episode.own_reward().error


def test_it_listens_beyond_loopback_only_for_an_agent_on_another_node(monkeypatch):
    monkeypatch.setattr(Gateway, "_node_ip", "127.0.0.2")
    hosts = []

    async def agent(api):
        await api.ask(user("1"))
        hosts.append(api.sdk.base_url.host)

    for agents_node in ("127.0.0.2", "127.0.0.3"):
        monkeypatch.setattr(AgentHost, "ip", agents_node)
        play(agent, Model("a"))
    assert hosts == [LOOPBACK, "127.0.0.2"]


def test_a_failure_of_the_rollout_service_is_not_blamed_on_the_agent():
    def fail(turn):
        raise JobFailed("no replica is left")

    async def agent(api):
        await api.ask(user("1"))

    with pytest.raises(JobFailed, match="no replica is left"):
        play(agent, ScriptedModel(fail))
