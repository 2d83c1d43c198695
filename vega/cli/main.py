"""The start of every installed program: it prepares the process, and picks the command that the arguments are for."""

import logging
import sys
from pathlib import Path

import typer

from vega.cli import vegas_commands
from vega.cli.commands import HELP_FLAGS, app, run
from vega.cli.output import exit_statuses
from vega.cli.vegas_commands import split_flags
from vega.quick_start import speed_up_process


def main(program: str = "vega") -> None:
    """Run `vega`, or another of the installed programs such as `vega-run`, on this process's arguments."""
    speed_up_process()
    _show_warnings()
    arguments, commands = sys.argv[1:], app
    if program == "vega":
        if arguments and _implies_run(arguments[0]):
            arguments = ["run", *arguments]
        takes_vegas_flags = arguments[:1] in (["fit"], ["run"], ["check"], ["estimate"])
    else:
        name = program.removeprefix("vega-").replace("-", "_")
        takes_vegas_flags = name == "run"
        command = run if takes_vegas_flags else exit_statuses()(getattr(vegas_commands, name))
        commands = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
        commands.command(no_args_is_help=program != "vega-process", context_settings=HELP_FLAGS)(command)
    with exit_statuses():
        arguments, options = split_flags(arguments) if takes_vegas_flags else (arguments, {})
    commands(arguments, prog_name=program, obj=options)


def _implies_run(word: str) -> bool:
    """Tell whether the first argument is a file or a flag, so that `vega FILE` stands for `vega run FILE`."""
    if word in ("-h", "--help", "--version", *(command.name for command in app.registered_commands)):
        return False
    return word.startswith("-") or "." in word or Path(word).is_file()


def _show_warnings() -> None:
    """Print what the package logs, such as a table's unseen values, as our other warnings are printed."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("warning: %(message)s"))
    logger = logging.getLogger("vega")
    logger.addHandler(handler)
    logger.propagate = False
