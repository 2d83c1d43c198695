"""Every YAML and Python block of the README and the manual runs. `doc_blocks.py` says how.

The blocks for MindSpore run in `test_mindspore_docs.py`, and those for object storage in `test_s3.py`.
"""

import subprocess
import textwrap
from pathlib import Path

import pytest
import yaml
from doc_blocks import (
    BLOCKS,
    PAGES,
    Block,
    CannotRun,
    assert_finished,
    blocks_of,
    each_block,
    prepare,
    require_complete,
    run_block,
    save,
    whole_pipeline,
)
from helpers import BIN, needs
from hosts import HOROVOD, RAY, offline_here, two_hosts

slow = pytest.mark.slow


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_block_escapes_under_another_label(page):
    for block in blocks_of(page):
        assert block.language in ("yaml", "python", "sh", "json", "toml", "ini", "text", ""), str(block)
        if not block.language:
            is_code = block.text.startswith(("import ", "from ", "class ", "def ", "@", "pipeline:", "general:"))
            assert not is_code, f"{block} needs the label yaml or python"


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_there_is_a_rule_for_running_each_block(block):
    if block.language == "yaml":
        assert whole_pipeline(yaml.safe_load(block.text), block.suite)["pipeline"]
    else:
        require_complete(block)
        assert block.suite in ("nothing", "ranks", "mindspore"), "Python blocks are not run on clusters"


@pytest.mark.parametrize(
    ("language", "text", "error", "message"),
    [
        ("yaml", "colour: red", CannotRun, "'colour' is not a step"),
        ("yaml", "trainer: {epoch: 3}", AssertionError, "did you mean 'epochs'"),
        ("python", "def score(network):\n    return 1", CannotRun, "neither registered nor used"),
        ("python", "model = ...", CannotRun, "write out"),
        ("python", "vega.no_such_function()", AttributeError, "no_such_function"),
    ],
)
def test_a_wrong_block_fails(language, text, error, message):
    fenced = textwrap.indent(f"```{language}\n{text}\n```\n", "  ")
    Path("page.md").write_text(f"A list:\n\n- An item\n{fenced}")
    (block,) = blocks_of(Path("page.md"))
    assert block == Block(Path("page.md"), 4, language, f"{text}\n")
    with pytest.raises(error, match=message):
        run_block(block)


@slow
@each_block("nothing")
@pytest.mark.usefixtures("inline")
def test_a_block_runs(block):
    run_block(block)


@slow
@each_block("ranks")
def test_a_block_runs_on_ranks(block):
    with offline_here():
        run_block(block)


def run_on(host, pipeline):
    save(pipeline)
    command = host.command(BIN / "vega-run", "pipeline.yml", "-t", "t", cwd=Path.cwd())
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    assert_finished()
    return done.stdout


@slow
@each_block("horovod")
def test_a_block_runs_with_horovod(block):
    """The two test hosts take the place of the hosts that the block names."""
    needs(HOROVOD, "Horovod")
    pipeline = prepare(block)
    with two_hosts() as (first, second):
        if cluster := pipeline["general"].get("cluster"):
            second.let_in(first)
            cluster |= {"master_ip": first.address, "slaves": [second.address]}
        assert "2 ranks (horovod)" in run_on(first, pipeline)


@slow
@each_block("ray")
def test_a_block_runs_on_ray(block, monkeypatch):
    """A test host takes the place of the head. It claims the CPUs and GPUs that a trial asks for, and has no GPU."""
    needs(RAY, "Ray")
    monkeypatch.setenv("RAY_AUTH_TOKEN", "a-token-for-this-test")
    pipeline = prepare(block)
    general = pipeline["general"]
    cpus, gpus = (general.get("worker", {}).get(kind, 1) for kind in ("cpus", "gpus"))
    with two_hosts() as (head, _):
        flags = f"""--head --block --node-ip-address={head.address} --num-cpus={cpus} --num-gpus={gpus}
            --object-store-memory=100000000 --temp-dir=/run/ray --include-dashboard=false --disable-usage-stats"""
        head.start(BIN / "ray", "start", *flags.split())
        head.shell("timeout 60 sh -c 'until ss -ltnp | grep -q raylet; do sleep 0.3; done'")
        general["cluster"] = f"{head.address}:6379"
        assert "of the Ray cluster" in run_on(head, pipeline)
