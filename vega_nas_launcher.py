"""The entry point of the commands.

It lives outside the package because other distributions (`vega`, the plotting widget, and `noah-vega`) install a
package of the same name. If one has overwritten ours, nothing inside ours can be trusted to say so.
"""

import importlib.util
import sys
from functools import partial
from pathlib import Path


def main(program: str = "vega") -> None:
    """Run one of the installed programs, after making sure that the package `vega` is ours."""
    _check_for_clash()
    try:
        from vega.cli.main import main as run_commands
    except ImportError as error:
        if error.name != "vega":
            raise
        print(f"error: {error}", file=sys.stderr)  # the package itself has said why it cannot run here
        sys.exit(2)

    run_commands(program)


run = partial(main, "vega-run")
inference = partial(main, "vega-inference")
progress = partial(main, "vega-progress")
process = partial(main, "vega-process")
kill = partial(main, "vega-kill")
verify_cluster = partial(main, "vega-verify-cluster")


def _check_for_clash() -> None:
    spec = importlib.util.find_spec("vega")
    found = Path(spec.origin) if spec and spec.origin else None
    ours = found is not None and b"vega.compat" in found.read_bytes()
    rivals = _rival_distributions()
    if ours and not rivals:
        return
    if rivals:
        cause = f"the distribution '{rivals[0]}' also installs a package named `vega`"
        remedy = (
            f"Give each its own virtual environment, or run `pip uninstall {' '.join(rivals)}` and reinstall vega-nas."
        )
    elif found:
        cause, remedy = f"{found} is not ours, yet is imported as `vega`", "Rename it, or take it off PYTHONPATH."
    else:
        cause, remedy = "files of the package `vega` are missing", "Reinstall vega-nas with pip's --force-reinstall."
    if ours:
        print(f"warning: {cause}, and cannot work beside vega-nas. {remedy}", file=sys.stderr)
    else:
        print(f"error: vega-nas cannot start, because {cause}. {remedy}", file=sys.stderr)
        sys.exit(2)


def _rival_distributions() -> list[str]:
    # importlib.metadata would parse every line of every record, which takes most of a second.
    records = (record for folder in sys.path for record in Path(folder).glob("*.dist-info/RECORD"))
    names = {
        record.parent.name.partition("-")[0]
        for record in records
        if b"\nvega/__init__.py," in b"\n" + record.read_bytes()
    }
    return sorted(name.replace("_", "-") for name in names - {"vega_nas"})
