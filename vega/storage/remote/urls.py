"""Recognizing URLs, and finding those settings of a step that name files by one."""

import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import unquote

from vega.config.node import Node

_URL = re.compile(r"([a-z][a-z0-9+-]+)://", re.IGNORECASE)
_CREDENTIALS = re.compile(r"^\w+://[^/@]*:[^/@]*@|^(s3a?|obs)://[^/]*:.*@|[?&][\w-]*(sig|token)\w*=", re.IGNORECASE)
_WEIGHTS_KEYS = ("pretrained", "pretrained_model_file", "teacher")
_FILE_KEYS = (*_WEIGHTS_KEYS, "model_desc_file", "models_folder", "hps_folder", "hps_file")
_DATA_KEY = re.compile(r"(^|_)(path|dir|folder|file|root)s?$")


def scheme_of(text: str) -> str | None:
    """Return a URL's scheme in lower case, or None if the text is no URL."""
    return match[1].lower() if (match := _URL.match(text)) else None


def holds_credentials(url: str) -> bool:
    """Tell whether a URL contains a password, a token or a signature."""
    return _CREDENTIALS.search(url) is not None


def path_on_this_host(location: str) -> Path | None:
    """Return what a plain path or a `file://` URL names, and None for any other URL."""
    if scheme_of(location) is None:
        return Path(location).expanduser().absolute()
    if scheme_of(location) != "file":
        return None
    text = re.sub("^localhost(?=/)", "", location.partition("://")[2])
    return Path(text if Path(text).exists() else unquote(text)).absolute()


def map_file_urls(node: Node, change: Callable[[Node], Node], keys: tuple[str, ...] = ()) -> Node:
    """Apply `change` to each URL of data, weights or models in `node`. `keys` is the node's path within its step."""
    if node.is_mapping:
        children = node.entries.items()
        return node.with_entries({k: map_file_urls(child, change, (*keys, *k.split("."))) for k, child in children})
    if node.is_list:
        return Node(tuple(map_file_urls(child, change, keys) for child in node.items), node.origin)
    if not keys or not isinstance(node.value, str) or (scheme := scheme_of(node.value)) is None:
        return node
    if "dataset" in keys:  # other keys are left alone, so that a dataset can have a `url` that it reads by itself
        return change(node) if _DATA_KEY.search(keys[-1]) else node
    is_ours = keys[-1] in _FILE_KEYS and "model_desc" not in keys and "network" not in keys
    return change(node) if is_ours and (keys[-1], scheme) != ("pretrained", "hf") else node


def file_urls(section: Node) -> list[Node]:
    """Return the nodes of a step that name data, weights or models by a URL."""
    found: list[Node] = []

    def note(node: Node) -> Node:
        found.append(node)
        return node

    map_file_urls(section, note)
    return found
