"""`vega check`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

from vega.cli.outcome import print_json
from vega.config.findings import ConfigError, Findings
from vega.errors import InputError
from vega.pipeline.check import CheckedStep, check_steps
from vega.pipeline.load import load_pipeline
from vega.pipeline.options import Options
from vega.report.text import counted, printable


def check_file(file: Path, options: Options, as_json: bool) -> int:
    """Print what was found, and return the exit status."""
    findings = Findings(options.strict)
    steps: list[CheckedStep] = []
    try:
        with redirect_stdout(sys.stderr):  # a plug-in may print as it is imported
            steps = check_steps(load_pipeline(file, options, findings), findings, reads_data=False)
    except ConfigError as error:
        for problem in error.problems:
            findings.add(problem)
    problems = findings.problems
    errors = sum(problem.severity == "error" for problem in problems)
    if as_json:
        listed = [
            {
                "name": s.name,
                "type": s.component.__name__,
                "trials": s.outlook.planned_trials,
                "objectives": s.outlook.objectives,
            }
            for s in steps
        ]
        print_json({"ok": not errors, "problems": [problem.to_json() for problem in problems], "steps": listed})
    else:
        for problem in problems:
            print(printable(str(problem)), file=sys.stderr)
        verdict = counted(errors, "error") if errors else f"ok, {counted(len(steps), 'step')}"
        print(
            f"{file}: {verdict}" + (f", {counted(len(problems) - errors, 'warning')}" if len(problems) > errors else "")
        )
    return InputError.exit_status if errors else 0
