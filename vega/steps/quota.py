"""Holding a search to its quota: screening networks before they cost a trial, and ending at a limit."""

import time
from random import Random
from typing import Any

from vega.config.findings import raising
from vega.config.node import Node
from vega.config.quota import Quota
from vega.errors import InputError, describe
from vega.report.records import Metrics
from vega.report.text import show_value
from vega.search.space import MAX_DRAWS, Sample, Space, sample_key
from vega.trainer.job import Role
from vega.trainer.planning import plan_trial
from vega.trainer.recipe import Candidate, resolve

_PATIENCE_SECONDS = 30


class Screen:
    def __init__(
        self, quota: Quota, section: Node, cache: dict[str, Any], measured: dict[str, Metrics | str] | None = None
    ) -> None:
        """`measured` may outlive the cache, which holds the data."""
        self._quota, self._section, self._cache = quota, section, cache
        self._measured = {} if measured is None else measured

    def admits(self, sample: Sample, desc: dict[str, Any] | None) -> bool:
        if not self._quota.screens_networks:
            return True
        # What arithmetic can refuse is not timed.
        counted = self._quota.counted
        for bounds in [counted, self._quota.bounds] if counted else [self._quota.bounds]:
            found = self.measure(sample, {bound.name for bound in bounds}, desc)
            if isinstance(found, str) or not all(bound.holds(found[bound.name]) for bound in bounds):
                return False
        return True

    def require_any(self, space: Space, smallest: Sample | None = None) -> None:
        """Raise InputError, with what was seen, if no sample seems to be within the quota."""
        if smallest is not None and self.admits(smallest, None):
            return
        rng, deadline = Random(0), time.monotonic() + _PATIENCE_SECONDS
        for _ in range(MAX_DRAWS):
            if self.admits(space.draw(rng), None):
                return
            if time.monotonic() > deadline:
                break
        measured = [found for found in self._measured.values() if isinstance(found, dict)]
        if not measured:
            raise InputError(f"no network of the space can be measured: {next(iter(self._measured.values()))}")
        spans = []
        for bound in self._quota.bounds:
            if not (values := [found[bound.name] for found in measured if bound.name in found]):
                continue
            meeting = sum(map(bound.holds, values))
            spans.append(
                f"{meeting} meet '{bound.text}' (they have {show_value(min(values))} to {show_value(max(values))})"
            )
        raise InputError(
            f"none of {len(measured):,} networks drawn from the space is within the quota: {', '.join(spans)}"
        )

    def measure(self, sample: Sample, names: set[str], desc: dict[str, Any] | None = None) -> Metrics | str:
        """Return at least these of the untrained network's metrics, or why it has none."""
        shaping = {key: value for key, value in sample.items() if key.startswith(("network", "dataset"))}
        known = self._measured.get(key := sample_key({"hps": shaping, "desc": desc}))
        if known is None or (isinstance(known, dict) and not names <= known.keys()):
            try:
                with raising() as findings:
                    plan = plan_trial(
                        resolve(self._section, Candidate.of("quota", shaping, desc or {}), Role.SEARCH), findings
                    )
                assert plan is not None
                self._measured[key] = (known or {}) | plan.measure(names, self._cache)
            except Exception as error:
                self._measured[key] = describe(error)
        return self._measured[key]
