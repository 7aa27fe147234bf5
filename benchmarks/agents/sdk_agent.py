"""One call through OpenAI's SDK, by an agent that is given its key and by one that finds it itself."""

from openai import OpenAI


def with_named_key(base_url: str, api_key: str, model: str, prompt: str) -> None:
    _ask(OpenAI(base_url=base_url, api_key=api_key), model, prompt)


def with_key_from_environment(model: str, prompt: str) -> None:
    _ask(OpenAI(), model, prompt)


def _ask(client: OpenAI, model: str, prompt: str) -> None:
    with client:
        client.chat.completions.create(model=model, messages=[{"role": "user", "content": prompt}])
