"""An ordinary verifiers environment of two turns. It knows nothing of Paceline."""

from difflib import SequenceMatcher

import verifiers.v1 as vf

__all__ = ["RepeatingEnv", "RepeatingTaskset"]

WORDS = ["river", "candle", "garden", "window", "pepper", "silver", "monkey", "ladder"]


class WordData(vf.TaskData):
    word: str


class WordTask(vf.Task[WordData]):
    @vf.reward(weight=1.0)
    async def likeness(self, trace: vf.Trace) -> float:
        return SequenceMatcher(None, trace.last_reply.strip(), self.data.word).ratio()


class RepeatingTaskset(vf.Taskset[WordTask, vf.TasksetConfig]):
    def load(self) -> list[WordTask]:
        return [WordTask(WordData(prompt=f"Remember: {word}", word=word), self.config.task) for word in WORDS]


class RepeatingConfig(vf.EnvConfig):
    agent: vf.AgentConfig = vf.AgentConfig()


class RepeatingEnv(vf.Env[RepeatingConfig]):
    async def run(self, task, agents):
        async with agents.agent.interaction(task) as interaction:
            if not (await interaction.turn()).terminated:
                await interaction.turn("Say only the word.")
