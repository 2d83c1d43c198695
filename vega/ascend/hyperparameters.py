"""A script's arguments, from the `[config]` section of an .ini file."""

import configparser
import re
from pathlib import Path

from vega.config.findings import refusal
from vega.config.node import Origin
from vega.config.text import read_text

_LAUNCHERS_OWN = {
    "device_id": "it comes from the rank table",
    "device_num": "it comes from the rank table",
    "mindrecord_dir": "give --mindrecord-dir instead",
}
# A quoted value or a single word, perhaps with a comment. In longer text, # and ; are taken to belong to it.
_VALUE = re.compile(r"""(?:"([^"]*)"|'([^']*)'|(\S+))(?:\s+[#;].*)?""")


class _Parser(configparser.ConfigParser):
    def optionxform(self, optionstr: str) -> str:
        return optionstr  # a script's flags are case-sensitive


def read_hyperparameters(path: Path) -> dict[str, str]:
    # An indented key would otherwise become part of the value above it.
    lines = [line.strip() for line in read_text(path).split("\n")]
    parser = _Parser(interpolation=None)
    try:
        parser.read_file(lines)
    except configparser.MissingSectionHeaderError as error:
        raise refusal(Origin(str(path), error.lineno), "expected [config] above this line") from error
    except configparser.ParsingError as error:
        raise refusal(Origin(str(path), error.errors[0][0]), "expected a line such as key = value") from error
    except (configparser.DuplicateOptionError, configparser.DuplicateSectionError) as error:
        repeated = getattr(error, "option", f"[{error.section}]")
        raise refusal(Origin(str(path), error.lineno), f"{repeated} is given twice") from error
    sections = [name for name in parser.sections() if name.strip().lower() == "config"]
    if len(sections) != 1:
        raise refusal(Origin(str(path)), f"expected one [config] section, found {len(sections)}")
    values = {key: _bare(value) for key, value in parser[sections[0]].items()}
    for key, remedy in _LAUNCHERS_OWN.items():
        if key in values:
            line = next(n for n, text in enumerate(lines, 1) if text.replace(":", "=").split("=")[0].strip() == key)
            raise refusal(Origin(str(path), line, key), f"the launcher sets this itself; {remedy}")
    return values


def _bare(value: str) -> str:
    return "".join(match.groups("")) if (match := _VALUE.fullmatch(value)) else value
