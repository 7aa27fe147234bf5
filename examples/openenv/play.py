"""Plays one episode of an OpenEnv server whose action is text, in an interpreter that has openenv.

As an agent's command, it reads the row from its standard input and prints the sum of the steps' rewards.
"""

import argparse
import json
import os
import sys

from openai import OpenAI
from openenv import GenericEnvClient


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="the environment's server")
    parser.add_argument("--action", default="message", help="the action's field that takes the model's reply")
    parser.add_argument("--turns", type=int, default=4)
    arguments, row, client = parser.parse_args(), json.load(sys.stdin), OpenAI()
    messages, reward = row["messages"], 0.0
    with GenericEnvClient(base_url=arguments.url).sync() as environment:
        result = environment.reset(seed=row["seed"])
        messages[-1]["content"] += f"\n\n{json.dumps(result.observation)}"
        for _ in range(arguments.turns):
            completion = client.chat.completions.create(model=os.environ["OPENAI_MODEL"], messages=messages)
            reply = completion.choices[0].message.content or ""
            result = environment.step({arguments.action: reply})
            reward += result.reward or 0
            if result.done:
                break
            messages.append({"role": "assistant", "content": reply})
            messages.append({"role": "user", "content": json.dumps(result.observation)})
    print(reward)


if __name__ == "__main__":
    main()
