"""Any Optuna sampler as a searcher."""

import warnings
from random import Random
from typing import Any

from vega.config.binding import signature_of
from vega.config.diagnostics import suggestion
from vega.errors import SettingError
from vega.lazy import is_installed, require_extra
from vega.report.ranking import costs
from vega.report.records import Status, TrialRecord
from vega.search.parameters import Choice, Interval, position
from vega.search.searcher import RandomSearcher
from vega.search.space import Sample
from vega.search.strategy import SearchProblem

_ATTEMPTS = 10


class OptunaSearcher(RandomSearcher):
    """The sampler sees choices as indices and every objective as a cost. Lists of bits are drawn at random."""

    proposing_changes_it = True

    def __init__(self, problem: SearchProblem, sampler: str, params: dict[str, Any]) -> None:
        super().__init__(problem)
        require_extra("optuna", "OptunaSearch", "optuna")
        import optuna

        self._optuna = optuna
        names = {name.lower(): name for name in optuna.samplers.__all__ if name.endswith("Sampler")}
        if (name := names.get(sampler.lower().removesuffix("sampler") + "sampler")) is None:
            raise SettingError("sampler", f"Optuna has no sampler '{sampler}'{suggestion(sampler, names.values())}")
        if name == "CmaEsSampler" and not is_installed("cmaes"):
            raise SettingError("sampler", "needs a further package; run: pip install cmaes")
        cls = getattr(optuna.samplers, name)
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            seed = {"seed": problem.seed} if "seed" in signature_of(cls) else {}
            self._study = optuna.create_study(
                sampler=cls(**seed | params), directions=["minimize"] * len(problem.objectives)
            )
        # Samplers that run out call this, which works only within `optimize`. Their repeats tell us the same.
        self._study.stop = lambda: None  # type: ignore[method-assign]
        self._asked: tuple[Any, Sample] | None = None
        self._open: dict[int, Any] = {}

    def propose(self, rng: Random) -> Sample | None:
        for _ in range(_ATTEMPTS):
            self._asked = self._ask(rng)
            if self.is_usable(self._asked[1]):
                return self._asked[1]
            self._drop_asked()
        return super().propose(rng)

    def adopt(self, trial: int, sample: Sample) -> None:
        super().adopt(trial, sample)
        if self._asked is None or self._asked[1] != sample:  # not the sampler's own, so make it take this one
            self._drop_asked()
            self._study.enqueue_trial({k: c for k, v in sample.items() if (c := self._code(k, v)) is not None})
            self._asked = self._ask(Random(0))
        self._open[trial], self._asked = self._asked[0], None

    def observe(self, trial: TrialRecord) -> None:
        if trial.status is Status.PAUSED or (asked := self._open.pop(trial.id, None)) is None:
            return
        states, found = self._optuna.trial.TrialState, costs(trial.performance, self._problem.objectives)
        if trial.status is Status.FINISHED and found:
            self._study.tell(asked, list(found))
            return
        if found and len(found) == 1:
            asked.report(found[0], trial.epochs)
        self._study.tell(asked, state=states.PRUNED if trial.status is Status.STOPPED else states.FAIL)

    def _ask(self, rng: Random) -> tuple[Any, Sample]:
        asked, space, sample = self._study.ask(), self._problem.space, Sample()
        for key, parameter in space.parameters.items():
            if not space.is_active(key, sample):
                continue
            if isinstance(parameter, Interval):
                suggest: Any = asked.suggest_int if parameter.whole else asked.suggest_float
                sample[key] = suggest(key, parameter.low, parameter.high, log=parameter.log)
            elif isinstance(parameter, Choice):
                count = len(parameter.choices)
                index = (
                    asked.suggest_int(key, 0, count - 1)
                    if parameter.ordered
                    else asked.suggest_categorical(key, range(count))
                )
                sample[key] = parameter.choices[index]
            else:
                sample[key] = parameter.draw(rng)
        return asked, sample

    def _code(self, key: str, value: Any) -> Any:
        parameter = self._problem.space.parameters[key]
        if isinstance(parameter, Choice):
            return position(value, parameter.choices)
        return value if isinstance(parameter, Interval) else None

    def _drop_asked(self) -> None:
        if self._asked is not None:
            self._study.tell(self._asked[0], state=self._optuna.trial.TrialState.FAIL)
            self._asked = None
