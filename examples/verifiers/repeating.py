"""An ordinary verifiers environment of two turns. It knows nothing of Paceline."""

from difflib import SequenceMatcher

import verifiers.v1 as vf

__all__ = ["RepeatingEnv", "RepeatingTaskset"]

CODES = ["24709", "81352", "60493", "15728", "93164", "47085", "52916", "38240"]


class CodeData(vf.TaskData):
    code: str


class CodeTask(vf.Task[CodeData]):
    @vf.reward(weight=1.0)
    async def likeness(self, trace: vf.Trace) -> float:
        return SequenceMatcher(None, trace.last_reply.strip(), self.data.code).ratio()


class RepeatingTaskset(vf.Taskset[CodeTask, vf.TasksetConfig]):
    def load(self) -> list[CodeTask]:
        return [CodeTask(CodeData(prompt=f"Remember: {code}", code=code), self.config.task) for code in CODES]


class RepeatingConfig(vf.EnvConfig):
    agent: vf.AgentConfig = vf.AgentConfig()


class RepeatingEnv(vf.Env[RepeatingConfig]):
    async def run(self, task, agents):
        async with agents.agent.interaction(task) as interaction:
            if not (await interaction.turn()).terminated:
                await interaction.turn("Say only the code.")
