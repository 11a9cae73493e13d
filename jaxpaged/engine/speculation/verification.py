"""The draws that follow a step with guesses."""

from typing import NamedTuple

from jaxpaged.engine.job import Row
from jaxpaged.engine.recorder import Draw, Draws, Recorder, Step
from jaxpaged.engine.runner.runner import Runner


class _Candidate(NamedTuple):
    """The draw that follows a row's known tokens and its first ``nth`` guesses."""

    row: Row
    nth: int

    @property
    def is_due(self) -> bool:
        """Whether it is the reply's next draw, and all the guesses before it were right."""
        job = self.row.job
        has_come_here = job.length == self.row.known_end + self.nth
        return job.running and job.is_sampling and has_come_here and all(self.row.verdicts)

    @property
    def draw(self) -> Draw:
        return Draw(self.row.job, self.row.job.index or 0, is_tentative=bool(self.row.guesses))


class Verification:
    """Holds a step's logits, and draws from them for as long as each row's guesses are right.

    A row draws one token at a time, just as without guesses. So its penalties, its grammar and its
    stop strings have each token before the next is drawn, and need no way back.
    """

    def __init__(self, step: Step, runner: Runner, recorder: Recorder) -> None:
        self.step, self._runner, self._recorder = step, runner, recorder
        candidates, places = list[_Candidate](), list[int]()
        for _, row, own in step.live_rows():
            candidates += [_Candidate(row, nth) for nth in range(len(row.guesses) + 1)]
            places += own[-len(row.guesses) - 1 :]
        blocks = runner.logits_at(step.outputs, places)
        self._blocks = [(candidates[part], logits) for part, logits in blocks]
        self._tried: set[_Candidate] = set()  # One that overflows gives no token, and stays due.

    def draw(self) -> list[Draws]:
        """Starts the next draw of each row that has one."""
        started = []
        for candidates, logits in self._blocks:
            due = [place for place, x in enumerate(candidates) if x.is_due and x not in self._tried]
            self._tried.update(candidates[place] for place in due)
            for part, own in self._runner.rows_at(logits, due):
                draws: list[Draw | None] = [candidates[place].draw for place in due[part]]
                started.append(self._recorder.start(draws, own))
        return started
