"""With tools or an environment, Paceline is the agent: it samples a turn, has it answered, and goes on."""

from paceline.protocol.config.rollout import RolloutSpec
from paceline.protocol.episodes import Action, StepResult, Turn
from paceline.protocol.errors import BadInput
from paceline.services.controller.rollout.episodes.hosts import EpisodeTask
from paceline.services.controller.rollout.gateway.recorder import CallContext, CallOptions, Recorder, Sampled
from paceline.services.controller.rollout.trajectory import Episode, Trajectory, opened
from paceline.services.data.chat.observations import ObservationEncoder
from paceline.services.data.rows.turns import as_turns, template_options
from paceline.workers.actors.environment_actor import EnvironmentActor


class ToolLoop:
    def __init__(self, spec: RolloutSpec, encoder: ObservationEncoder, task: EpisodeTask) -> None:
        self._spec, self._encoder, self._task, self._episode = spec, encoder, task, Episode()
        self._recorder = Recorder(encoder.chat, task.limits, task.seed, task.sample)
        self._options = template_options(task.prompt.row.columns)

    async def play(self) -> Trajectory:
        is_whole = True
        try:
            if context := await self._begin():
                is_whole = await self._converse(context)
        except BadInput as error:  # The chat template refuses the environment's messages.
            self._episode.add(StepResult(error=str(error), is_at_fault=False))
        trajectory = self._recorder.trajectory(self._episode)
        trajectory.truncated |= not is_whole
        return trajectory

    async def _begin(self) -> CallContext | None:
        prompt, episode = self._task.prompt, self._episode
        began: StepResult = await self._task.call(EnvironmentActor.begin, self._task.start)
        episode.add(began)
        if began.error:
            return None
        if not began.turns:
            return CallContext(None, as_turns(prompt.row.prompt), prompt.ids.tolist())
        ids = self._encoder.prompt_ids(
            opened(prompt.row, self._encoder.chat.escaped(began.turns)), self._options
        )
        if len(ids) >= self._task.limits.context:
            episode.add(
                StepResult(error="the environment's first observation takes all of rollout.max_new_tokens")
            )
            return None
        episode.opening = began.turns
        return CallContext(None, opened(prompt.row, began.turns), ids)

    async def _converse(self, context: CallContext) -> bool:
        """Return false if a limit ends the episode."""
        options = CallOptions(self._encoder.tools, reports_malformed_calls=True)
        while context.length < self._task.limits.context:
            (sampled,) = await self._recorder.call(context, options)
            calls = sampled.reply.calls
            if not (calls or self._spec.environment):
                return True
            is_last = not self._recorder.turns_left or self._episode.seconds > self._spec.episode_seconds
            if calls and is_last:  # A tool's result would go unread. An environment's reward still counts.
                return False
            action = Action(episode=self._task.start.episode, text=sampled.reply.text, calls=calls)
            result: StepResult = await self._task.call(EnvironmentActor.step, action)
            self._episode.add(result)
            self._episode.tool_calls += len(result.turns) if calls else 0
            if result.is_over or is_last:
                return result.is_over
            context = self._after(sampled, result.turns)
        return False

    def _after(self, sampled: Sampled, observations: list[Turn]) -> CallContext:
        encoder, most = self._encoder, self._spec.max_observation_tokens
        turns = [turn | {"content": encoder.shortened(turn["content"], most)} for turn in observations]
        ids = encoder.observation_ids(turns, self._options, is_closed=self._recorder.is_closed(sampled))
        return CallContext(sampled, turns, ids)
