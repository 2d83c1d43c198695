"""The docs' links, whole pipelines and commands. `test_doc_blocks.py` runs their YAML and Python."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import typer
from doc_blocks import PAGES, blocks_of
from helpers import BIN, ROOT, problems, status

from vega.cli.commands import app
from vega.cli.reference import list_registry


def commands_of(page):
    return [line for block in blocks_of(page) if block.language == "sh" for line in block.text.splitlines()]


def anchors_of(page):
    """Return the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs_links_and_whole_pipelines_are_right(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.is_file()
        assert not anchor or anchor in anchors_of(linked), f"{linked.name} has no heading for #{anchor}"
    for block in blocks_of(page):
        if block.language == "yaml" and "pipeline:" in block.text:
            Path("pipeline.yml").write_text(block.text)
            assert problems(strict=True) == []


def test_every_command_in_the_docs_is_one_that_we_take():
    """Also those that need a cluster or a device."""
    group, seen = typer.main.get_command(app), set()
    for line in (line for page in PAGES for line in commands_of(page)):
        if match := re.search(r"\bvega[ -]((?!nas).*)", line):
            name, *arguments = shlex.split(match[1], comments=True)
            group.commands[name].make_context(name, arguments)
            seen.add(name)
    assert seen >= {"fit", "run", "predict", "ascend-launch"}


def test_the_reference_is_what_the_registry_gives(capsys):
    """`vega list --markdown > docs/reference.md` writes it."""
    list_registry(None, [], as_json=False, as_markdown=True)
    assert capsys.readouterr().out == (ROOT / "docs/reference.md").read_text()


@pytest.mark.slow
def test_the_tutorial_works_as_it_is_written():
    Path("examples").symlink_to(ROOT / "examples")
    environment = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    printed = ""
    for line in commands_of(ROOT / "docs/tutorial.md"):
        done = subprocess.run(shlex.split(line), capture_output=True, text=True, env=environment, timeout=240)
        assert done.returncode == 0, done.stderr
        printed += done.stdout
    assert status("tasks/first")["status"] == "finished"
    assert Path("tasks/first/export/model.onnx").stat().st_size <= 500_000
    assert Path("sevens.csv").read_text().count(".png,7,") > 160
    assert "input,prediction,probability\ndata/digits/3/3.png,3," in printed


def test_tuning_a_loop_changes_as_many_lines_as_the_manual_says():
    blocks = blocks_of(ROOT / "docs/python.md")[:3]
    plain, ours, optunas = ([line.partition("  #")[0] for line in block.text.splitlines()] for block in blocks)
    assert [sum(line not in plain for line in tuned) for tuned in (ours, optunas)] == [7, 11]
