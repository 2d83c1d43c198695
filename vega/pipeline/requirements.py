"""The packages that `general.requires` names."""

import importlib.metadata
import sys

from packaging.requirements import Requirement

from vega.config.findings import Findings
from vega.config.node import Node


def check_requirements(listed: Node, findings: Findings, before_a_run: bool) -> None:
    """`vega check` only warns, since it may be run on another machine."""
    for item in listed.items:
        with findings.blaming(item):
            requirement = Requirement(item.as_text)
            if requirement.name in sys.stdlib_module_names or (
                requirement.marker and not requirement.marker.evaluate()
            ):
                continue
            try:
                installed = importlib.metadata.version(requirement.name)
            except importlib.metadata.PackageNotFoundError:
                report = findings.error if before_a_run else findings.warn
                report(item, f"{requirement.name} is not installed; run: pip install '{requirement}'")
                continue
            if not requirement.specifier.contains(installed, prereleases=True):
                findings.warn(item, f"asks for {requirement}, but {installed} is installed")
