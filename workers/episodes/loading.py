"""A job's agent, tools and environment are loaded and checked here, for the plan and for the episodes."""

from paceline.protocol.episodes import EnvironmentSetup
from paceline.protocol.errors import BadInput
from paceline.protocol.redaction import remember_secret
from paceline.workers.episodes.agents import AgentCommand, AgentFunction
from paceline.workers.episodes.environment import EnvironmentClass
from paceline.workers.episodes.tools import Tool
from paceline.workers.runtime.plugins import load_function


class EpisodeCode:
    def __init__(self, setup: EnvironmentSetup) -> None:
        for secret in setup.secrets:
            remember_secret(secret)
        self.agent: AgentFunction | AgentCommand | None = None
        if setup.agent and setup.agent.function:
            self.agent = AgentFunction(setup.agent.function, setup.options)
        elif setup.agent and setup.agent.command:
            self.agent = AgentCommand(setup.agent.command)
        self.environment = EnvironmentClass(setup.environment, setup.options) if setup.environment else None
        tools = [Tool(name.rpartition(":")[2], load_function(name), setup.options) for name in setup.tools]
        taken = {name for tool in tools for name in tool.options}
        if self.environment:
            tools += self.environment.tools
            taken |= self.environment.options.keys()
        self.tools = {tool.name: tool for tool in tools}
        if len(self.tools) < len(tools):
            raise BadInput("rollout: two tools have the same name")
        if not self.agent and (unknown := setup.options.keys() - taken):
            raise BadInput(
                f"rollout.options: '{min(unknown)}' is no parameter of a tool or of the environment's class"
            )
