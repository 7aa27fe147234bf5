"""Plays one task of any verifiers environment, in an interpreter that has verifiers.

As an agent's command, it reads the row from its standard input and prints the reward. With --rows N, it
prints the first N tasks as the job's rows instead.
"""

import argparse
import asyncio
import json
import os
import sys
import tomllib
from pathlib import Path

from verifiers.v1.clients import ModelContext
from verifiers.v1.configs.client import EvalClientConfig, TrainClientConfig
from verifiers.v1.utils.loaders import load_environment, resolve_env_config


async def play(environment, number: int, client_kind: type) -> dict[str, float]:
    (task,) = environment.taskset.skip(number).take(1)
    client = client_kind(base_url=os.environ["OPENAI_BASE_URL"], api_key_var="OPENAI_API_KEY")
    async with environment.serving():
        episode = await environment.run_episode(task, ModelContext(os.environ["OPENAI_MODEL"], client))
    if not episode.ok:
        errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
        sys.exit(f"the episode failed: {errors}")
    traces = [trace for trace in episode.traces if trace.agent.trainable]
    parts = {name: part.value for trace in traces for name, part in trace.rewards.items() if part}
    return parts | {"score": sum(trace.reward for trace in traces) / len(traces)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="a TOML file with the [env] table of verifiers or prime-rl")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--token-ids", action="store_true", help="let verifiers render, as under prime-rl")
    arguments = parser.parse_args()
    environment = load_environment(resolve_env_config(tomllib.loads(arguments.config.read_text())["env"]))
    if arguments.rows:
        for number, task in enumerate(environment.taskset.take(arguments.rows)):
            prompt = task.data.model_dump(mode="json", exclude_none=True).get("prompt") or f"Task {number}"
            print(json.dumps({"prompt": prompt, "task": number}))
        return
    client_kind = TrainClientConfig if arguments.token_ids else EvalClientConfig
    print(json.dumps(asyncio.run(play(environment, json.load(sys.stdin)["task"], client_kind))))


if __name__ == "__main__":
    main()
