"""The syntaxes in which models mark their reasoning."""

import re
from typing import NamedTuple

from paceline.protocol.reasoning import END_THINK, THINK


class ReasoningSyntax(NamedTuple):
    opening: str
    closing: str
    headers: str = "(?!)"  # This matches the headers of messages within a turn, which are not shown.
    label: str = ""  # It follows the opening.

    def opened_by(self, prompt: str) -> str:
        """Returns the opening, with its white space, if the prompt ends in that."""
        _, opening, after = prompt.rpartition(self.opening)
        return opening + after if opening and after.strip() in ("", self.label) else ""

    def in_think_tags(self, text: str) -> str:
        before, *opened = text.split(self.opening)
        closed = (each.removeprefix(self.label).replace(self.closing, END_THINK, 1) for each in opened)
        return THINK.join([before, *closed])

    def continued(self, prompt: str, whole: str) -> str | None:
        """Rewrites `whole`, a template's text of a prompt and its reply, so that it starts with `prompt`.

        Many templates open reasoning, or open and close it, only in the prompt that a model is sampled from.
        It returns None if the reply cannot follow that prompt.
        """
        opening, closing = rf"{re.escape(self.opening)}{self.label}\s*", rf"{re.escape(self.closing)}(\s*)"
        ending = re.search(rf"(?:{opening}|(?:{opening})?{closing})\Z", prompt[-256:])
        if not ending or not whole.startswith(head := prompt.removesuffix(ending[0]).rstrip()):
            return None
        reply, is_closed = whole[len(head) :].lstrip(), self.closing in ending[0]
        if empty := re.match(rf"(?:{opening})?{closing}", reply):
            reply = reply[empty.end() :]
        elif reasons := re.match(opening, reply):
            return None if is_closed else prompt + reply[reasons.end() :]
        if is_closed:
            return prompt + reply
        line = "\n" if prompt.endswith("\n") else ""
        return prompt + line + self.closing + (empty[1] if empty else 2 * line) + reply


_SYNTAXES = (
    ReasoningSyntax(  # gpt-oss
        "<|channel|>analysis<|message|>",
        "<|end|>",
        r"<\|start\|>assistant|<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|>\w+| \w+)?<\|message\|>",
    ),
    ReasoningSyntax(" to=self<|message|>", "<|eom|>", r"<\|start\|>assistant| to=\w+<\|message\|>"),  # Muse
    ReasoningSyntax("<|channel>", "<channel|>", r"<\|turn>model\n", label="thought"),  # Gemma 4
    ReasoningSyntax("<|content_thinking|>", "<|end_message|>"),  # Inkling
    ReasoningSyntax("[THINK]", "[/THINK]"),  # Mistral
    ReasoningSyntax("<|START_THINKING|>", "<|END_THINKING|>"),  # Command A
    ReasoningSyntax("<seed:think>", "</seed:think>"),  # Seed-OSS
)


def syntax_in(text: str) -> ReasoningSyntax:
    """`text` is what a template holds and writes. Models without a syntax of their own learn `<think>`."""
    return next((each for each in _SYNTAXES if each.opening in text), ReasoningSyntax(THINK, END_THINK))
