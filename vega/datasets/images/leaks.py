"""Keeping copies and groups of images in one split, and the warnings about them."""

import numpy as np
from numpy.typing import NDArray

from vega.datasets.cutting import Indices, connected, first_equal
from vega.datasets.images.listing import MOST_FILES_NAMED, Listing


def groups_of(listing: Listing, originals: Indices) -> Indices | None:
    """Return a number for each image that it shares with its copies and its group, or None if it has neither.

    `originals` gives for each image the first one of which it is a copy.
    """
    rows = np.arange(len(originals))
    groups = np.where(_are_too_many(listing, originals), rows, originals)
    if listing.groups:
        groups = connected(len(rows), np.tile(rows, 2), np.append(groups, first_equal(np.array(listing.groups))))
    return None if (groups == rows).all() else groups


def copies_found(listing: Listing, originals: Indices) -> list[str]:
    """Return the warnings that count the copies among the images, and that name those whose targets differ."""
    copies, names, targets = np.flatnonzero(originals != np.arange(len(originals))), listing.names, listing.targets
    if not len(copies):
        return []
    example = f"as {names[copies[0]]} is of {names[originals[copies[0]]]}"
    warnings = [
        f"{len(copies)} of the {len(names)} images are copies of others, {example}; "
        "no image is scored if its copy is trained on"
    ]
    differing = copies[(targets[copies] != targets[originals[copies]]).reshape(len(copies), -1).any(1)]
    if len(differing):
        pairs = [
            " and ".join(f"{names[one]} ({_target(listing, one)})" for one in (originals[row], row))
            for row in differing[:MOST_FILES_NAMED]
        ]
        more = "; and more" if len(differing) > MOST_FILES_NAMED else ""
        warnings.append(
            f"{len(differing)} image(s) are labeled differently from their copies: {'; '.join(pairs)}{more}"
        )
    return warnings


def shared_groups(listing: Listing, training: Listing, split: str) -> list[str]:
    """Return a warning if the user's own validation or test split has groups that the training data has too."""
    if not (shared := sorted(set(listing.groups or ()) & set(training.groups or ()))):
        return []
    groups = f"{len(shared)} group(s) of the {split} images, such as '{shared[0]}',"
    return [f"{groups} are in the training data too, so the score may be too good for new groups"]


def _are_too_many(listing: Listing, originals: Indices) -> NDArray[np.bool_]:
    """Mark the copies that are most of a class, which could not be cut if they stayed together.

    They are cut like other images, and those that are held out are left out of the scores.
    """
    labels = np.array(listing.labels or [0] * len(originals))
    _, pair, counts = np.unique(originals * (labels.max() + 1) + labels, return_inverse=True, return_counts=True)
    are_most = counts[pair] > np.maximum(np.bincount(labels)[labels] / 2, 1)
    return np.isin(originals, originals[are_most])


def _target(listing: Listing, row: int) -> str:
    if listing.values is None:
        return listing.classes[listing.labels[row]]
    if not listing.classes:
        return f"{listing.values[row]:g}"
    return ", ".join(listing.classes[label] for label in np.flatnonzero(listing.values[row])) or "no label"
