import json
import time
from pathlib import Path

import pytest
import yaml
from helpers import problems
from hypothesis import given
from hypothesis import strategies as st

from vega.config.diagnostics import ConfigError, Diagnostics, raising
from vega.config.reader import decode, parse, read_file
from vega.config.refs import RefResolver

CLEAN = "# naïve\na:\n  rate: 0.001\n  on: true\n  names: [é, b]\n"
VALUE = {"a": {"rate": 0.001, "on": True, "names": ["é", "b"]}}


def read(content, name="file.yml"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with raising() as diagnostics:
        return read_file(Path(name), diagnostics)


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "  \n\n"),
        CLEAN.replace("0.001", "1e-3").replace("true", "yes"),
        CLEAN.replace("0.001", "!!float 1e-3").replace("true", "TRUE"),
        CLEAN.replace("rate: ", "rate:\t"),
        f"---\n{CLEAN}...\n---\n",
        CLEAN + "\x1a",
    ],
)
def test_files_as_people_save_them(content):
    assert read(content).plain() == VALUE


def test_json_with_tabs_escapes_and_line_numbers():
    value = VALUE | {"odd": '😀 \\ " /\t'}
    node = read(json.dumps(value, indent="\t"), "file.JSON")
    assert node.plain() == value
    assert node["a"]["on"].origin.line == 4


@pytest.mark.parametrize(
    ("text", "value"),
    [("4.0e6", 4e6), ("1e2", 100.0), ("010", 10), ("1_000", 1000), ("12:30", "12:30"), ("2026-01-02", "2026-01-02"),
     ("No", False), ("~", None), ("'1e-3'", "1e-3"), ("-.5", -0.5), ("!!str 3", "3"), ("1.2.3", "1.2.3")],
)  # fmt: skip
def test_scalars(text, value):
    found = read(f"key: {text}")["key"].value
    assert (found, type(found)) == (value, type(value))


def test_anchors_and_merge_keys():
    node = read("a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {x: 3, <<: [*a, *b]}\nd: *a\n")
    assert node["c"].plain() == {"x": 3, "y": 1, "z": 2}
    assert node["d"].plain() == {"x": 1, "y": 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a:\n  b: 1\n  b: 2\n", "file.yml:3: a.b: duplicate key; it is also on line 2"),
        ("a:\n\tb: 1\n", "file.yml:2: a tab is used to indent"),
        ("a:\n\u00a0\u00a0b: 1\n", "file.yml:2: .*special space"),
        ("a: 1\nb: \u201cDigits\u201d\n", "file.yml:2: b: .*typographic quotes"),
        ("a: 1\nb: café\n".encode("cp1252"), "file.yml:2: byte 0xe9 is not valid UTF-8"),
        (b"\xef\xbb\xbfa: 1\n\xe9: 2\n", "file.yml:2: byte 0xe9 is not valid UTF-8"),
        ("a: [1, 2\nb: 3\n", r"file.yml:2: not valid YAML.*from line 1"),
        ("a: {local_base_path}/output\n", "quote a value that starts with '{'"),
        ("a: 1\n---\nb: 2\n", "file.yml:3: a second document"),
        ("a: &a [*a]\n", "alias"),
        ("```yaml\na: 1\n```\n", "file.yml:1: not valid YAML: remove the Markdown fence"),
        ("a: !!python/object/apply:os.system [touch ran]\n", "plain data only"),
        ("a: !!int x\n", "not a valid !!int"),
        (b"PK\x03\x04\x00", "is this a text file"),
    ],
)
def test_unreadable_files_name_line_and_cause(content, message):
    with pytest.raises(ConfigError, match=message):
        read(content)
    assert not Path("ran").exists()


def test_bad_json_names_its_line():
    with pytest.raises(ConfigError, match=r"f\.json:2: not valid JSON: a comma stands before"):
        read('{"a": 1,\n}', "f.json")


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))
DEEP_ALIASES = "a0: &a0 x\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 999))


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("#" * 3_000_000, "f.yml", "larger than 2 MiB"),
        ("[" * 500_000, "f.yml", "nested more than 50"),
        ("[" * 500_000 + "]" * 500_000, "f.json", "nested more than 50"),
        (DEEP_ALIASES, "f.yml", "nested more than 50"),
        (LAUGHS, "f.yml", "more than 200,000 values"),
        (f"a: &a {'x' * 10**6}\nb: [{'*a, ' * 90_000}]", "f.yml", "f.yml:2: b.*more than 20,000,000 characters"),
        (f"a: &a {'x' * 10**6}\n*a : [{'1, ' * 30}]", "f.yml", "more than 20,000,000 characters"),
    ],
    ids=[
        "size",
        "depth",
        "json depth",
        "alias depth",
        "alias expansion",
        "alias of a long text",
        "alias as a long key",
    ],
)
def test_limits(content, name, message):
    begun = time.process_time()
    with pytest.raises(ConfigError, match=message):
        read(content, name)
    assert time.process_time() - begun < 20  # expanding any of them would take far longer


def resolved(text, step):
    diagnostics = Diagnostics()
    node = RefResolver(read(text), diagnostics).step(step)
    return node.plain() if node else "\n".join(map(str, diagnostics.problems))


def test_ref_merges_replaces_and_withholds_in_dependency_order():
    text = """
first: {trainer: {ref: second.trainer, optimizer: {params: {lr: 1}}, loss: {type: L1Loss}}}
second: {trainer: {ref: shared.base, epochs: 3}}
shared:
  base:
    optimizer: {type: SGD, params: {lr: 2, momentum: 0.9}}
    loss: {type: MSELoss, params: {reduction: sum}}
    callbacks: Mine
    max_train_steps: 2
    with_valid: false
"""
    assert resolved(text, "first")["trainer"] == {
        "optimizer": {"type": "SGD", "params": {"lr": 1, "momentum": 0.9}},
        "loss": {"type": "L1Loss"},
        "with_valid": False,
        "epochs": 3,
    }


def test_refs_cannot_multiply_a_long_text():
    sections = "".join(f"  k{number}: {{ref: shared}}\n" for number in range(30))
    with pytest.raises(ConfigError, match=r"step\.k\d+\.ref: refs copy more than"):
        resolved(f"shared: {{text: {'x' * 10**6}}}\nstep:\n{sections}", "step")


def test_bad_refs_are_named():
    assert "'b' has no 'traner'; did you mean 'trainer'?" in resolved("a: {x: {ref: b.traner}}\nb: {trainer: {}}", "a")
    assert "cycle: a.x -> b.y -> a.x" in resolved("a: {x: {ref: b.y}}\nb: {y: {ref: a.x}}", "a")


plain_data = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**20), 10**20) | st.floats(allow_nan=False) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=8,
)


@given(plain_data)
def test_any_json_reads_back(value):
    assert read(json.dumps({"key": value}, indent=1), "f.json").plain() == {"key": value}


@given(st.binary(max_size=60) | st.text("ab: -[]{},&*!?|>'\"#%<\t\n1.e~", max_size=40).map(str.encode))
def test_any_bytes_give_a_tree_or_our_error(data):
    try:
        node = parse(decode(data, "f"), "f", Diagnostics())
    except ConfigError as error:
        assert str(error).startswith("error: f")  # noqa: PT017
    else:
        assert all(child.origin.source == "f" for child in node.walk())


def _paths(value, path=()):
    yield path
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield from _paths(child, (*path, key))


FULL = """
general: {seed: 1, workers: 2, task: {task_id: a}, worker: {timeout: 5, env: [A]}, requires: [numpy], logger: {}}
pipeline: [s, t]
s:
  pipe_step: {type: SearchPipeStep}
  search_algorithm: {type: RandomSearch, policy: {num_sample: 2}, objective_keys: [accuracy, params]}
  search_space:
    hyperparameters:
      - {key: network.body.base_channel, type: INT, range: [2, 4], slice: 2}
      - {key: trainer.optimizer.type, type: CATEGORY, range: [SGD, Adam]}
      - {key: dataset.batch_size, type: ORDINAL, range: [8, 16]}
    condition: [{child: dataset.batch_size, parent: trainer.optimizer.type, type: EQUAL, range: [SGD]}]
    forbidden: [{dataset.batch_size: 8, network.body.base_channel: 2}]
  dataset: {type: Digits, common: {train_portion: 0.5}, train: {transforms: [{type: RandomCrop, padding: 1}]}, val: {}}
  model:
    head: a
    model_desc: {modules: [body, head], body: {type: ResNetGeneral}, head: {type: LinearClassificationHead}}
  trainer:
    optimizer: {type: SGD, params: {lr: 0.1}}
    lr_scheduler: {type: WarmupScheduler, by_epoch: false, params: {after_scheduler_config: {type: CosineAnnealingLR}}}
    loss: {type: CrossEntropyLoss, params: {weight: balanced}}
    metric: {type: accuracy, params: {topk: [1]}}
    callbacks: []
  evaluator: {type: Evaluator, host_evaluator: {metric: [{type: auc}]}}
t:
  pipe_step: {type: TrainPipeStep, models_folder: "{local_base_path}/output/s", load_weights: true}
  dataset: {ref: s.dataset}
  trainer: {ref: s.trainer, epochs: 2, hps_file: ~}
"""
WRONG = [
    None,
    True,
    -1,
    0.5,
    float("nan"),
    "",
    "word",
    "\0",
    "a.b",
    [],
    [[]],
    [None],
    ["a", "a"],
    {},
    {"type": []},
    {"a": 1},
]


def test_the_full_file_is_right():
    assert problems(yaml.safe_load(FULL)) == []


@pytest.mark.parametrize("section", ["general", "pipeline", "s", "t"])
def test_any_value_in_any_place_gives_a_checked_config_or_our_error(section):
    @given(
        st.sampled_from(list(_paths(yaml.safe_load(FULL)[section], (section,)))), st.sampled_from(WRONG) | plain_data
    )
    def check(path, value):
        config = parent = yaml.safe_load(FULL)
        for key in path[:-1]:
            parent = parent[key]
        parent[path[-1]] = value
        for problem in problems(config):
            assert not any(name in problem for name in ("TypeError", "KeyError", "AttributeError", "IndexError"))

    check()
