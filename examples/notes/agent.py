"""An ordinary agent on OpenAI's SDK. It compacts its history to a short note, and must go on from that."""

from openai import OpenAI

SYSTEM = {"role": "system", "content": "Be brief."}


def remember(base_url: str, api_key: str, model: str, prompt: str, answer: str) -> dict[str, float]:
    client = OpenAI(base_url=base_url, api_key=api_key)

    def ask(*texts: str) -> str:
        """The texts are the user's and the model's in turn. A reply has room for little but the word."""
        turns = [
            {"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)
        ]
        reply = client.chat.completions.create(model=model, messages=[SYSTEM, *turns], max_tokens=3)
        return reply.choices[0].message.content

    note = ask(prompt)
    question = f"Recall the word {note}"  # The prompt is gone from here on.
    reply = ask(question)
    is_first_try = answer in reply.lower()
    if not is_first_try and answer in note.lower():
        reply = ask(question, reply, "Only the word.")
    noted, recalled = answer in note.lower(), answer in reply.lower()
    return {"score": (noted + recalled + is_first_try) / 3, "noted": noted, "recalled": recalled}
