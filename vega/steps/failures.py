"""When failed trials are a reason to stop, and how to say so."""

import re
from collections.abc import Sequence

from vega.config.general import GeneralSettings
from vega.errors import RunFailed
from vega.report.records import Status, TrialRecord
from vega.search.parameters import same
from vega.trainer.job import Role

TIMEOUT = "timeout:"  # opens the error of a trial that ran too long
_PATIENCE_WITH_A_SUSPECT = 4


def timed_out(trial: TrialRecord) -> bool:
    return (trial.error or "").startswith(TIMEOUT)


class FailureWatch:
    def __init__(self, general: GeneralSettings, role: Role) -> None:
        self._general = general
        self._watching = role is Role.SEARCH and general.stop_after_failures > 0
        self._failed: list[TrialRecord] = []

    def recall(self, trial: TrialRecord) -> None:
        """Take in a trial of an earlier run. Its failure does not count again, but its success does."""
        self._watching &= trial.status in (Status.FAILED, Status.RUNNING, Status.INTERRUPTED)

    def observe(self, trial: TrialRecord) -> None:
        """Raise RunFailed if the step should not go on."""
        failed = trial.status is Status.FAILED
        if failed and not self._general.skip_trainer_error:
            raise RunFailed(f"a trial failed, and general.skip_trainer_error is false. {explain(trial)}")
        self._watching = self._watching and failed and all(_kind(other) == _kind(trial) for other in self._failed[:1])
        if not self._watching:
            return
        self._failed.append(trial)
        # A value that all of them share, as a grid's first cells do, may be the cause; other values may yet work.
        suspect = any(all(same(other.hps.get(k), v) for other in self._failed) for k, v in trial.hps.items())
        limit = self._general.stop_after_failures
        if len(self._failed) >= limit * (_PATIENCE_WITH_A_SUSPECT if suspect and limit > 1 else 1):
            raise RunFailed(
                f"0 of {len(self._failed)} succeeded, and all failed alike, so the search stopped early "
                f"(general.stop_after_failures: 0 would go on). {explain(self._failed[0])}"
            )


def require_success(trials: Sequence[TrialRecord], of_all: bool) -> None:
    failed = [trial for trial in trials if trial.status is Status.FAILED]
    if not trials:
        raise RunFailed("no trial ran")
    finished = sum(trial.status is Status.FINISHED for trial in trials)
    if failed and (of_all or not finished):
        raise RunFailed(f"{finished} of {len(trials)} succeeded. {explain(failed[0])}")


def explain(trial: TrialRecord) -> str:
    return f"Trial {trial.id} failed: {trial.error}" + (f"\n\n{trial.traceback.rstrip()}" if trial.traceback else "")


def _kind(trial: TrialRecord) -> str:
    return re.sub(r"[-+]?\d[\d.e+-]*", "", (trial.error or "").partition("\n")[0])
