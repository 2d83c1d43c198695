"""Where a pipeline's data and backup are: the platforms' flag for data, and what a URL may hold."""

from pathlib import PurePosixPath

from vega.config.findings import Findings
from vega.config.node import Node, typed
from vega.datasets.base import SPLITS
from vega.storage.remote.connect import LOGIN_VARIABLES, check_url
from vega.storage.remote.urls import file_urls


def with_data_at(step: Node, place: Node) -> Node:
    """Point a step's data set at a place. What the file names as a file, or for one split, is looked for in it."""
    if not (dataset := typed(step["dataset"])).is_mapping:
        return step

    def moved(written: Node, is_a_splits: bool) -> Node:
        name = PurePosixPath(written.as_text if written.given else "")
        is_inside = is_a_splits or (name.suffix[1:].isalpha() and name.suffix != PurePosixPath(place.as_text).suffix)
        return Node(f"{place.as_text.rstrip('/')}/{name.name}", place.origin) if is_inside else place

    parts = [part for part in ("common", *SPLITS) if dataset[part]["data_path"].given]
    differ = len({dataset[part]["data_path"].as_text for part in parts if part != "common"}) > 1
    for part in parts:
        dataset = dataset.with_path(f"{part}.data_path", moved(dataset[part]["data_path"], differ and part != "common"))
    if dataset["data_path"].given or not parts:
        dataset = dataset.with_path("data_path", moved(dataset["data_path"], False))
    return step.with_entries({"dataset": dataset})


def check_locations(general: Node, steps: list[Node], findings: Findings) -> None:
    """Nothing is fetched, and no credential may be on its way into the records or a snapshot."""
    backup = general["task"]["backup_base_path"]
    for url in [*(url for step in steps for url in file_urls(step)), *[backup] * isinstance(backup.value, str)]:
        with findings.blaming(url):
            check_url(url.value)
    for name in general["worker"]["env"].items:
        if name.value in LOGIN_VARIABLES:
            findings.error(name, "would put a credential into the snapshot; set it in each node's own environment")
