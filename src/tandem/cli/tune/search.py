"""Runs the trials, stage by stage, until all are done or the time is used up."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path

from tandem.cli.flags.parser import Given
from tandem.cli.tune.progress import Progress
from tandem.cli.tune.setups import Setup, Setups, Stage, is_lossy, label
from tandem.cli.tune.traffic import ROUNDS, TrafficOptions, count_known_answers, run_rounds, size_traffic
from tandem.cli.tune.trials import Trial, answers_needed, best, ranked, tied
from tandem.errors import TandemError
from tandem.qualify.client import Endpoint
from tandem.qualify.quality.figures import summarise
from tandem.qualify.quality.record import RECORD_NAME, load_record, record_again, record_texts, save_record
from tandem.qualify.quality.texts import Text
from tandem.qualify.reports.publish import number
from tandem.qualify.server import describe
from tandem.qualify.units import span_text

_SLOW_SHARE = 0.75
"""A candidate whose first round has less than this share of the best rate gets no more rounds."""
_FINALISTS = 3
_MEASURING_SHARE = 0.5
"""The share of a trial's time that goes to the traffic. The rest is for starting the server."""
_QUALITY_TOKENS = 8192


@dataclass(frozen=True)
class SearchPlan:
    """The options of one run of `tandem tune`."""

    folder: Path
    duration: float
    deadline: float
    """The time on `time.perf_counter` at which a running trial is abandoned."""
    timeout: float
    traffic: TrafficOptions
    quality_texts: list[Text] | None
    """The texts on which lossy set-ups are scored, or None if none are to be tried."""


class _OutOfTime(Exception):
    """The duration has no room for the next trial, or ended during one."""


class Search:
    """Tries set-ups one at a time, and saves the progress after each.

    A resumed search goes through the same stages again. It takes a stored trial in place of running one.
    """

    def __init__(
        self,
        setups: Setups,
        plan: SearchPlan,
        progress: Progress,
        start_server: Callable[[Given, Path], AbstractAsyncContextManager[Endpoint]],
        say: Callable[[str], None],
    ) -> None:
        self._setups = setups
        self._plan = plan
        self._progress = progress
        self._start_server = start_server
        self._say = say
        self._reached: list[Trial] = []
        """The trials that this run has reached, in order."""
        self.finished = False

    @property
    def trials(self) -> list[Trial]:
        """Return the trials to choose from. They include those of earlier runs that this run has not reached."""
        earlier = [trial for trial in self._progress.trials if trial not in self._reached]
        if self._plan.quality_texts is None:
            earlier = [trial for trial in earlier if not is_lossy(trial.setup)]
        return self._reached + earlier

    async def run(self) -> None:
        first = self._setups.first()
        with contextlib.suppress(_OutOfTime):
            for setup in first:
                await self._try(setup)
            fitting = next((trial.setup for trial in self._reached if trial.state != "does not fit"), first[0])
            for stage in self._stages():
                # If nothing has worked yet, a later stage may still find what does, such as drafts turned off.
                leader = best(self._reached)
                for setup in stage(leader.setup if leader else fitting):
                    if leader or not is_lossy(setup):
                        await self._try(setup)
            await self._measure_leaders_again()
            self.finished = True

    def _stages(self) -> list[Stage]:
        return self._setups.later_stages(lossy=self._plan.quality_texts is not None)

    async def _try(self, setup: Setup) -> None:
        leader = best(self._reached)
        if leader and leader.transport and setup == leader.setup | {"--link": leader.transport}:
            return  # The leader chose this link by itself.
        if any(trial.setup == setup for trial in self._reached):
            return
        trial = next((trial for trial in self._progress.trials if trial.setup == setup), None)
        if trial and self._is_final(trial):
            self._reached.append(trial)
            return
        if trial:
            self._progress.trials.remove(trial)
        trial = self._planned(setup)
        if trial.state == "running":
            if leader and is_lossy(setup) and not (self._plan.folder / RECORD_NAME).exists():
                await self._run_trial(leader)  # The earlier run had no --lossy, so it left no record.
            await self._run_trial(trial)
        else:
            self._say(f"{label(setup)}: does not fit")
        self._reached.append(trial)

    def _is_final(self, trial: Trial) -> bool:
        """Return whether a stored trial stands.

        A set-up that ran out of time is tried again under a longer --timeout.
        """
        return trial.state != "timed out" or self._plan.timeout <= trial.seconds

    def _planned(self, setup: Setup) -> Trial:
        try:
            context = self._setups.fit(setup).max_context
        except TandemError as error:
            return Trial(setup, "does not fit", str(error))
        traffic = self._progress.traffic
        if traffic and context < traffic.context:
            detail = f"It has {context:,} tokens of context, and the traffic needs {traffic.context:,}."
            return Trial(setup, "does not fit", detail)
        return Trial(setup, "running", max_context=context)

    async def _measure_leaders_again(self) -> None:
        """Give the leaders a second start and more rounds, since other work on the machine can slow one start."""
        order = [trial for trial in ranked(self._reached) if trial.state == "measured"]
        finalists = order[:2] + [trial for trial in order[2:_FINALISTS] if tied(trial, order[0])]
        if len(finalists) < 2:
            return
        finalists = [trial for trial in finalists if len(trial.rounds) <= ROUNDS]
        if sum(trial.seconds for trial in finalists) < self._plan.deadline - time.perf_counter():
            for trial in finalists:
                await self._run_trial(trial)

    async def _run_trial(self, trial: Trial) -> None:
        """Start the trial's server and measure it. A trial that is cut short leaves the progress as it was."""
        progress, plan, began = self._progress, self._plan, time.perf_counter()
        left = plan.deadline - began
        # A trial may take half as long as the quickest so far, because a first start also compiles the kernels.
        if left <= min((each.seconds for each in progress.trials if each.state == "measured"), default=0) / 2:
            raise _OutOfTime
        is_new, earlier_state, earlier_rounds = trial.state == "running", trial.state, list(trial.rounds)
        if is_new:
            progress.trials.append(trial)
        log = plan.folder / f"trial-{len(list(plan.folder.glob('trial-*.log'))) + 1}.log"
        trial.state = "running"
        progress.save(plan.folder)
        self._say(f"{label(trial.setup)}: starting, with {span_text(left)} left")
        try:
            async with (
                asyncio.timeout(min(plan.timeout, left)),
                self._start_server(self._setups.given | trial.setup, log) as endpoint,
            ):
                await self._measure(trial, endpoint)
        except TandemError as error:
            trial.state, trial.detail = "failed", f"{str(error).rstrip('.')}. See {log.name}."
        except TimeoutError:
            if left < plan.timeout:
                raise _OutOfTime from None
            trial.state = "timed out"
            trial.detail = f"It did not finish within --timeout, {span_text(plan.timeout)}. See {log.name}."
        finally:
            if trial.state != "running":
                trial.seconds = plan.timeout if trial.state == "timed out" else time.perf_counter() - began
            elif is_new:
                progress.trials.remove(trial)
            else:
                trial.state, trial.rounds = earlier_state, earlier_rounds
            progress.save(plan.folder)
        outcome = trial.detail or f"{number(trial.rate)} tok/s"
        self._say(f"{label(trial.setup)}: {trial.state}: {outcome}")

    async def _measure(self, trial: Trial, endpoint: Endpoint) -> None:
        progress, leader = self._progress, best(self._reached)
        trial.known_answers = await count_known_answers(endpoint)
        if trial.known_answers < (needed := answers_needed(self._reached)):
            raise TandemError(f"It got {trial.known_answers} known answers right, and another set-up got {needed}.")
        if progress.traffic is None:
            assert trial.max_context is not None
            seconds = _MEASURING_SHARE * self._plan.duration / self._expected_trials(trial.setup)
            progress.traffic = await size_traffic(endpoint, self._plan.traffic, seconds, trial.max_context)
        is_slow = False
        rounds = run_rounds(endpoint, progress.traffic, self._plan.traffic.own, seed=len(trial.rounds))
        async with contextlib.aclosing(rounds):
            async for result in rounds:
                trial.rounds.append(result)
                if leader and len(trial.rounds) == 1 and trial.rate < _SLOW_SHARE * leader.rate:
                    is_slow = True
                    break
        await self._score_quality(trial, endpoint)
        server = await describe(endpoint)
        if server.restarts:
            raise TandemError("A worker crashed or hung, and the server restarted it.")
        trial.max_context = server.max_context
        trial.transport = server.status.get("transport")
        trial.state = "slow" if is_slow else "measured"

    async def _score_quality(self, trial: Trial, endpoint: Endpoint) -> None:
        """Record the first lossless set-up's log-probabilities, and compare each lossy set-up with that record."""
        folder, texts, traffic = self._plan.folder, self._plan.quality_texts, self._progress.traffic
        if texts is None or traffic is None or trial.quality:
            return
        if is_lossy(trial.setup):
            earlier = load_record(folder)
            record = await record_again(endpoint, earlier, say=lambda _: None)
            trial.quality = summarise(record, earlier).overall.change
        elif not (folder / RECORD_NAME).exists():
            # The traffic was sized to the hardware's speed, so a text no longer than the traffic is affordable too.
            tokens = min(_QUALITY_TOKENS, max(traffic.context, traffic.own_prompts * traffic.output_tokens))
            save_record(folder, await record_texts(endpoint, texts, tokens, tokens, say=lambda _: None))

    def _expected_trials(self, setup: Setup) -> int:
        """Count the trials that the search would have if `setup` stayed the best, and two second starts."""
        return len(self._setups.first()) + sum(len(stage(setup)) for stage in self._stages()) + 2
