"""What the steps of a longer ensemble share: they tell a stopping server whether they still have work."""

from collections.abc import Sequence
from functools import cached_property

from matchserve_server.launch.draining import StepActivity, Stopping
from matchserve_server.steps.base import Answer, Job, MatchingStep, Request


class ChainedStep(MatchingStep[Job]):
    # Only the first step turns requests away, since those that reach a later one were taken before.
    is_first = False

    @cached_property
    def _activity(self) -> StepActivity:
        return StepActivity()

    def answer(self, requests: Sequence[Request]) -> list[Answer]:
        if self.is_first and self._activity.is_stopping():
            return [Stopping() for _ in requests]
        with self._activity.busy():
            return super().answer(requests)
