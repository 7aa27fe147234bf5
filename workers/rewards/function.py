"""A reward process loads the job's reward functions, and calls them on its main thread."""

import asyncio
import copy
import dis
import functools
import inspect
import socket
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from paceline.protocol.config.rewards import BUILTIN_OPTIONS, RewardSpec
from paceline.protocol.config.secret_options import remember_secrets_in
from paceline.protocol.errors import BadInput, mapping_hint, suggestion
from paceline.protocol.redaction import redact
from paceline.workers.rewards.builtin.registry import builtin_reward
from paceline.workers.rewards.calls import (
    Call,
    CallTraits,
    Context,
    Load,
    Outage,
    Outcome,
    RewardGroup,
    Sample,
)
from paceline.workers.rewards.conventions import Fields, convention_of
from paceline.workers.rewards.process import framed, load_or_refuse, read_message, serve_together
from paceline.workers.rewards.signature import Signature
from paceline.workers.runtime.plugins import describe_failure, load_function

_CALLERS = (__file__, str(Path(__file__).with_name("conventions.py")))


class RewardFunction:
    def __init__(self, spec: RewardSpec, context: Context) -> None:
        remember_secrets_in(spec)
        self.name = spec.logged_as
        self._file, colon, name = spec.name.rpartition(":")
        if not colon and name not in BUILTIN_OPTIONS:
            hint = suggestion(name, BUILTIN_OPTIONS)
            raise BadInput(
                f"reward: unknown reward '{name}' (your own is file.py:function or ./model); {hint}"
            )
        self.function = load_function(spec.name) if colon else builtin_reward(spec, context)
        self.signature = Signature.of(self.function, f"reward '{name}'")
        self.convention = convention_of(self.signature, name)(self.signature, context)
        self._options = self.signature.typed(spec.options, f"reward '{self.name}'") if colon else {}
        if taken := set(self._options) & set(self.convention.reserved):
            raise BadInput(f"reward '{self.name}' gets '{min(taken)}' from each sample, so it is no option")
        seconds = context.seconds if colon else getattr(self.function, "longest_call", context.seconds)
        self.traits = CallTraits(self.convention.takes_group, _is_async(self.function), seconds)

    def check_rows(self, rows: Sequence[tuple[str, RewardGroup]]) -> None:
        """Refuses rows that lack a field which the function needs."""
        convention = self.convention
        needed = self.signature.required - {*self._options}
        if convention.fills_gaps:
            needed -= {*convention.reserved}
        offers = ((where, {*convention.fields(row, Sample("", [], False))}) for where, row in rows)
        if convention.fills_gaps and rows:
            in_any = set().union(*(offered for _, offered in offers))
            self._refuse_lack(needed, in_any, rows[0][0], "every row")
        for where, offered in offers:
            self._refuse_lack(needed, offered, where, "this row")

    def reads(self, field: str) -> bool:
        """TRL's rewards often name a parameter that they never use, so their code is searched for it."""
        function = inspect.unwrap(self.function)
        if not (inspect.isfunction(function) and self.signature.accepts(field)):
            return field in self.signature.named
        operands = (instruction.argval for instruction in dis.get_instructions(function))
        return any(field in (each if isinstance(each, tuple) else [each]) for each in operands)

    def call(self, group: RewardGroup) -> list[Outcome]:
        """A plain function runs outside any event loop, so it may start its own."""
        if self.traits.is_async:
            return _event_loop().run_until_complete(self.call_async(group))
        scoring = self.convention.score(self._invoke, group)
        try:
            scoring.send(None)  # It awaits only `_invoke`, which never suspends for a plain function.
        except StopIteration as end:
            return end.value
        except KeyboardInterrupt:
            raise
        except BaseException as failure:
            return [self._failed(failure)] * len(group.samples)
        raise AssertionError("a plain reward was suspended")

    async def call_async(self, group: RewardGroup) -> list[Outcome]:
        limit = asyncio.timeout(seconds := self.traits.limit_for(group))
        try:
            async with limit:
                return await self.convention.score(self._invoke, group)
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as failure:
            if limit.expired():
                outcome = Outcome.of_timeout(seconds, _trace(failure.__cause__ or failure))
            else:
                outcome = self._failed(failure)
            return [outcome] * len(group.samples)

    async def _invoke(self, fields: Fields) -> Any:
        value = self.function(**fields | copy.deepcopy(self._options))
        if not inspect.isawaitable(value):
            return value
        return await value if self.traits.is_async else _event_loop().run_until_complete(value)

    def _failed(self, failure: BaseException) -> Outcome:
        error = describe_failure(failure, self._file)
        return Outcome(
            error=f"raised {printable(error, 1000)}",
            traceback=_trace(failure),
            is_at_fault=not isinstance(failure, Outage),
        )

    def _refuse_lack(self, needed: set[str], offered: set[str], where: str, subject: str) -> None:
        if missing := needed - offered:
            raise BadInput(
                f"{where}: reward '{self.name}' needs '{min(missing)}', which {subject} lacks "
                f"(it offers: {', '.join(sorted(offered)):.300}); {mapping_hint(min(missing))}"
            )


class BySourceFunction(RewardFunction):
    """The row's `data_source` selects a built-in comparison, or a user's function of any convention."""

    def __init__(self, spec: RewardSpec, context: Context) -> None:
        super().__init__(spec, context)
        self._own = {
            source: RewardFunction(RewardSpec(name=name, label=self.name), context)
            for source, name in spec.functions_by_source.items()
        }
        takes_group = any(each.traits.takes_group for each in self._own.values())
        self.traits = self.traits._replace(takes_group=takes_group)

    def check_rows(self, rows: Sequence[tuple[str, RewardGroup]]) -> None:
        for function in dict.fromkeys(self._own_for(row) for _, row in rows):
            share = [(where, row) for where, row in rows if self._own_for(row) is function]
            check = function.check_rows if function else super().check_rows
            check(share)

    def reads(self, field: str) -> bool:
        return any(each.reads(field) for each in self._own.values())

    def call(self, group: RewardGroup) -> list[Outcome]:
        own = self._own_for(group)
        if own and own.traits.takes_group:
            return own.call(group)
        call = own.call if own else super().call
        return [call(group.only([place]))[0] for place in range(len(group.samples))]

    def _own_for(self, group: RewardGroup) -> RewardFunction | None:
        return self._own.get(str(group.columns.get("data_source")))


def load_rewards(specs: Sequence[RewardSpec], context: Context) -> list[RewardFunction]:
    names = [spec.logged_as for spec in specs]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise BadInput(
            f"reward: two rewards are called '{repeated}'; each is logged by name, so give one a 'label'"
        )
    return [
        (BySourceFunction if spec.name == "by_source" else RewardFunction)(spec, context) for spec in specs
    ]


def serve(channel: socket.socket) -> None:
    """Scores until the pool hangs up. It stays on the main thread, where alarm-based timeouts work."""
    with channel.makefile("rb") as incoming:
        load: Load = read_message(incoming)
        functions = load_or_refuse(channel, lambda: load_rewards(load.rewards, load.context))
        channel.sendall(framed([function.traits for function in functions]))

        async def answer(call: Call) -> list[Outcome]:
            return await functions[call.reward].call_async(call.group)

        if load.overlaps:
            asyncio.run(serve_together(channel, answer))
            return
        while True:
            key, call = read_message(incoming)
            channel.sendall(framed((key, functions[call.reward].call(call.group))))


def _is_async(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """All calls share one, as a client that a reward keeps is bound to the loop that it first met."""
    return asyncio.new_event_loop()


def _trace(failure: BaseException) -> str:
    """Formats the traceback from the reward's own frame on."""
    frames = failure.__traceback__
    while frames and frames.tb_frame.f_code.co_filename in _CALLERS:
        frames = frames.tb_next
    return printable("".join(traceback.format_exception(type(failure), failure, frames)), 8000)


def printable(text: str, limit: int) -> str:
    text = redact(text)  # Shortening could cut a secret in half.
    if len(text) > limit:
        text = f"{text[: limit // 2]} ... {text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode()
