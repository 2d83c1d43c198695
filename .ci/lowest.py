"""Print the oldest versions that pyproject.toml accepts, for `make test-lowest`.

Each bound becomes an exact version. A resolver's own "lowest" mode would quietly take a newer release when the bound
cannot be installed, and the bound would then be untested.
"""

import argparse
import re
import sys
import tomllib
from pathlib import Path


def at_lower_bound(requirement: str) -> str:
    """Turn `name>=1.2,<3` into `name==1.2`."""
    if not (match := re.fullmatch(r"(.*?)>=([\d.]+)(,[^;]*)?", requirement)):
        sys.exit(f"pyproject.toml: write '{requirement}' as NAME>=VERSION, so that its oldest release can be tested")
    return f"{match[1]}=={match[2]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", action="store_true", help="print the version of Python instead")
    parser.add_argument("--extras", type=lambda text: text.split(","), default=[], help="separated by commas")
    options = parser.parse_args()
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    if options.python:
        print(at_lower_bound(project["requires-python"]).removeprefix("=="))
        return
    of_extras = [requirement for extra in options.extras for requirement in project["optional-dependencies"][extra]]
    print(*map(at_lower_bound, project["dependencies"] + of_extras), sep="\n")


if __name__ == "__main__":
    main()
