"""The YAML and Python blocks of the README and the manual, and how each one is run.

No block is listed anywhere. A block's own text decides where it goes in a pipeline and which suite runs it, and a
block for which there is no rule raises `CannotRun`. It is first checked as it is written, and then run in small.
"""

import ast
import copy
import dataclasses
import re
import runpy
import textwrap
from pathlib import Path

import pytest
import yaml
from doc_files import supply_files
from helpers import ROOT, command, problems, status

import vega
from vega.config.general import GeneralSettings
from vega.registry.factory import user_entries
from vega.trainer.settings import TrainerSettings

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
FENCE = re.compile(r"^ *(```+|~~~+)(.*)\n((?:.*\n)*?) *\1$", re.MULTILINE)

# A fragment is laid over this. The search's widths reach from 9,000 to 2.4 million MACs, so that quotas can be met.
BASE = """
search:
  pipe_step: {type: SearchPipeStep}
  search_algorithm: {type: RandomSearch, trials: 2}
  search_space: {hyperparameters: [{key: network.widths, type: INT, range: [2, 64]}]}
  dataset: {type: Digits}
  model: {model_desc: {type: ConvNet, stages: 1, widths: 4, depths: 2}}
  trainer: {epochs: 2}
train:
  pipe_step: {type: FullyTrainPipeStep}
  dataset: {type: Digits}
  trainer: {epochs: 2}
"""
SEARCH_SECTIONS = {"search_algorithm", "search_space"}
STEP_SECTIONS = {"pipe_step", "dataset", "model", "trainer", "evaluator", *SEARCH_SECTIONS}
# For the run, a count under one of these keys is lowered to this.
SMALL_COUNTS = {"trials": 3, "epochs": 2, "min_epochs": 1, "warmup_iters": 1, "seeds": 2, "world_size": 2}
# And a sweep's cells get these settings, since a full VGG alone takes half a minute.
NARROW = {"resnet18": {"network.base_channel": 4}, "vgg11_bn": {"network.base_channel": 4, "network.hidden": 16}}


class CannotRun(Exception):
    """There is no rule for running a block. Either complete the block, or add a rule here."""


@dataclasses.dataclass(frozen=True)
class Block:
    page: Path
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def suite(self):
        """What the block needs: `ascend`, `mindspore`, `s3`, `horovod`, `ray`, `ranks` or `nothing`."""
        code = re.sub(r"#.*", "", self.text)
        signs = {
            "ascend": r"\bNPU\b",
            "mindspore": r"mindspore|MindRecord|Hccl",
            "s3": r"s3://",
            "horovod": r"slaves|[Hh]orovod",
            "ray": r"\bcluster\b",
            "ranks": r"distributed|devices_per_trainer|\bmesh\b",
        }
        return next((suite for suite, sign in signs.items() if re.search(sign, self.page.stem + code)), "nothing")


def blocks_of(page):
    text = page.read_text()
    return [
        Block(page, text.count("\n", 0, fence.start()) + 1, fence[2].strip(), textwrap.dedent(fence[3]))
        for fence in FENCE.finditer(text)
    ]


BLOCKS = [block for page in PAGES for block in blocks_of(page) if block.language in ("yaml", "python")]


def each_block(suite):
    """Return the mark that runs a test once for each block of a suite."""
    return pytest.mark.parametrize("block", [block for block in BLOCKS if block.suite == suite], ids=str)


def laid_over(base, fragment):
    """Merge mappings key by key, except that one which names another `type` replaces what was there."""
    if not (isinstance(base, dict) and isinstance(fragment, dict)):
        return copy.deepcopy(fragment)
    if fragment.get("type", base.get("type")) != base.get("type"):
        return copy.deepcopy(fragment)
    return copy.deepcopy(base) | {key: laid_over(base.get(key), value) for key, value in fragment.items()}


def whole_pipeline(fragment, suite="nothing"):
    """Return the pipeline that a fragment belongs in, judging by its top-level keys."""
    if not isinstance(fragment, dict):
        raise CannotRun("a YAML block must be a mapping")
    if "pipeline" in fragment:
        return fragment
    general, sections, steps = {"backend": "mindspore"} if suite in ("mindspore", "ascend") else {}, {}, {}
    for key, value in fragment.items():
        if key == "general":
            general |= value
        elif key in STEP_SECTIONS:
            sections = laid_over(sections, {key: value})
        elif isinstance(value, dict) and value.keys() & STEP_SECTIONS:
            steps[key] = value
        elif key in {field.name for field in dataclasses.fields(GeneralSettings)}:
            general[key] = value
        elif key in {field.name for field in dataclasses.fields(TrainerSettings)}:
            sections = laid_over(sections, {"trainer": {key: value}})
        else:
            raise CannotRun(f"'{key}' is not a step, a section of one, or a key of `general` or `trainer`")

    base = yaml.safe_load(BASE)
    if suite == "ray" or sections.keys() & SEARCH_SECTIONS:
        base = {"search": with_sections(base["search"], sections)}
    elif suite == "horovod":
        on_ranks = base["train"] | {"model": base["search"]["model"], "pipe_step": {"type": "HorovodTrainStep"}}
        base = {"train": with_sections(on_ranks, laid_over({"trainer": {"distributed": {"world_size": 2}}}, sections))}
    elif sections:
        base = {"train": with_sections(base["train"] | {"model": base["search"]["model"]}, sections)}
    steps = laid_over(base, steps)
    return {"general": general, "pipeline": list(steps), **steps}


def with_sections(step, sections):
    """Lay sections over a step of the base, and change what no longer goes with them."""
    step = copy.deepcopy(step)
    if is_users_trainer(sections):
        del step["dataset"], step["model"]
    elif sections.get("dataset", {}).get("type") in ("Table", "Criteo"):
        step["model"] = {"model_desc": {"type": "MLP"}}
    return laid_over(step, sections)


def is_users_trainer(step):
    """A script or a function needs no network, and has no batches that could be limited."""
    return step.get("trainer", {}).get("type", "Trainer") != "Trainer"


def in_small(pipeline):
    """Return a pipeline with few trials, few epochs and two batches in each."""

    def lowered(value, key=""):
        if isinstance(value, dict):
            return {name: lowered(child, name.split(".")[-1]) for name, child in value.items()}
        if isinstance(value, list):
            return [lowered(child) for child in value]
        return min(value, SMALL_COUNTS[key]) if key in SMALL_COUNTS and isinstance(value, int) else value

    small = lowered(pipeline)
    for step in (small[name] for name in small["pipeline"]):
        has_batches = step.get("search_algorithm", {}).get("type") != "PortfolioSearch"
        if "dataset" in step and has_batches and not is_users_trainer(step):
            step["trainer"] = step.get("trainer", {}) | {"max_train_steps": 2, "max_valid_steps": 2}
        if step.get("search_algorithm", {}).get("screen") is True:
            step["search_algorithm"]["screen"] = {"candidates": 3}
        if "matrix" in step["pipe_step"]:
            networks = step["pipe_step"]["matrix"].get("network.type", [])
            narrow = [{"when": {"network.type": name}, "set": NARROW[name]} for name in networks if name in NARROW]
            step["pipe_step"]["settings"] = step["pipe_step"].get("settings", []) + narrow
    small["general"] = {"seed": 0} | small.get("general", {})
    return small


def save(pipeline):
    Path("pipeline.yml").write_text(yaml.safe_dump(pipeline, sort_keys=False))


def prepare(block, upload=None):
    """Check a YAML block at its full size, supply the files that it names, and return its pipeline in small."""
    pipeline = whole_pipeline(yaml.safe_load(block.text), block.suite)
    for other in blocks_of(block.page):  # It may name a class that the same page defines.
        if any(re.search(rf"\b{name}\b", block.text) for name in registered_names(other)):
            execute(other)
    supply_files(pipeline, upload)
    save(pipeline)
    found = problems(strict=True)
    assert not found, found
    return in_small(pipeline)


def run_here(pipeline, task_id="t"):
    """Run a pipeline with this process as its driver."""
    save(pipeline)
    vega.run("pipeline.yml", task_id=task_id, strict=True, quiet=True)
    assert_finished(task_id)


def assert_finished(task_id="t"):
    task = status(f"tasks/{task_id}")
    trials = [trial for step in task["steps"] for trial in step["trials"]]
    errors = [trial["error"] for trial in trials if trial["status"] == "failed"]
    assert not errors, errors
    assert task["status"] == "finished"
    assert any(trial["status"] == "finished" for trial in trials)


def run_block(block, upload=None):
    if block.language == "yaml":
        run_here(prepare(block, upload))
    else:
        run_python(block)


def registered_names(block):
    """Return the names of the classes and functions that a Python block registers."""
    if block.language != "python":
        return []
    definitions = [node for node in ast.parse(block.text).body if isinstance(node, ast.ClassDef | ast.FunctionDef)]
    return [node.name for node in definitions if any("register" in ast.unparse(each) for each in node.decorator_list)]


def require_complete(block):
    """Raise CannotRun for a Python block with a gap, or with a definition that running it would never reach."""
    tree = ast.parse(block.text)
    if any(isinstance(node, ast.Constant) and node.value is ... for node in ast.walk(tree)):
        raise CannotRun("write out what `...` stands for")
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} | set(registered_names(block))
    for node in tree.body:
        is_unused = isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name not in used
        if is_unused and not node.name.lower().startswith("test"):
            raise CannotRun(f"'{node.name}' is neither registered nor used")


def write_python(block, name):
    """Save a block as a file. `import vega` is all that a block may leave unsaid."""
    Path(name).write_text(f"import vega\n{block.text}")
    return str(Path(name).absolute())


def execute(block):
    return runpy.run_path(write_python(block, f"block_{block.line}.py"), run_name="__main__")


def run_python(block):
    """Run a Python block beside the pipeline and the tasks that it names, and then use what it has defined."""
    require_complete(block)
    if re.search(r"^(class Test|def test_)", block.text, re.MULTILINE):
        run_with_pytest(block)
        return
    base = in_small(whole_pipeline({}, block.suite))
    for task_id in sorted(set(re.findall(r"tasks/(\w+)", block.text))):
        run_here(base, task_id)
    save(base)
    before = set(user_entries()[0])
    execute(block)
    names = registered_names(block)
    added = [(kind, name) for kind, name in user_entries()[0] if (kind, name) not in before and name in names]
    assert {name for _, name in added} == set(names)
    for kind, name in added:
        run_here(in_small(whole_pipeline(fragment_using(kind, name, block), block.suite)), f"with_{name}")


def fragment_using(kind, name, block):
    """Return a fragment that makes a pipeline use a registered component."""
    if kind == vega.ClassType.NETWORK and "choose" in block.text:
        return {"model": {"model_desc": {"type": name}}, "search_space": {"type": "MarkedChoices"}}
    if kind == vega.ClassType.NETWORK:
        return {"model": {"model_desc": {"type": name}}}
    if kind == vega.ClassType.TRAINER:
        return {"trainer": {"type": name, "epochs": 2}} | yaml.safe_load(SEARCH_OVER_X)
    for other in blocks_of(block.page):
        if other.language == "yaml" and re.search(rf"\b{name}\b", other.text):
            return yaml.safe_load(other.text)
    raise CannotRun(f"no YAML block of the page uses '{name}'")


SEARCH_OVER_X = """
search_algorithm: {objective_keys: loss}
search_space: {hyperparameters: [{key: lr, type: FLOAT, range: [0.01, 0.4]}]}
"""


def run_with_pytest(block):
    """Run a block of tests. The parts of the example package are there for it to test."""
    Path("conftest.py").write_text(
        f"import sys, vega\nsys.path.append({str(ROOT / 'examples/plugin_package')!r})\n"
        "vega.ClassFactory.lazy_register('vega_annealing', "
        "{'search': ['search_algorithm:Annealing'], 'network': ['network:GatedMLP']})\n"
    )
    done = command("pytest", write_python(block, "test_block.py"))
    assert done.returncode == 0, done.stdout + done.stderr
