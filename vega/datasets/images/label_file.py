"""A flat folder of validation images, whose classes are listed in a text file, as ImageNet is distributed."""

import json
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from vega.config.findings import suggestion
from vega.datasets.holdout import names_split
from vega.datasets.images.listing import Listing, class_finder, folded, images_in
from vega.errors import InputError, SettingError

_SUFFIXES = (".txt", ".csv", ".tsv")
_LARGEST_BYTES = 2**26
_FORMS = "a line for each image, as in `ILSVRC2012_val_00000001.JPEG n01751748`"


def find_label_file(folder: Path) -> Path:
    """Look inside the folder, and beside it, for a text file that has `val` in its name."""
    nearby = sorted([*folder.iterdir(), *folder.parent.iterdir()])
    found = [
        path
        for path in nearby
        if path.suffix.lower() in _SUFFIXES and not path.name.startswith(".") and names_split(path.stem, "val")
    ]
    if not found:
        advice = f"sort them into class folders, or name a file with {_FORMS}"
        raise SettingError("label_file", f"the images in {folder} lie loose, so their classes are not known; {advice}")
    if len(found) > 1:
        raise SettingError("label_file", f"both {found[0]} and {found[1]} may list the classes of {folder}; name one")
    return found[0]


def list_labelled_images(folder: Path, label_file: Path, classes: Sequence[str]) -> Listing:
    """Give each image in the folder the class that the file names. `classes` are those that the model knows."""
    names = [str(Path(path).relative_to(folder)) for path in images_in(str(folder))]
    rows = _rows(label_file)
    if rows and all(len(cells) == 1 for _, cells in rows):
        written = _in_order(rows, names, label_file, classes)
    else:
        written = _by_name(rows, names, label_file)
    find_class = class_finder(classes)
    # Where the classes are named by numbers, a number cannot also stand for a place in their list.
    places = {} if any(name.isdecimal() for name in classes) else {str(n): n for n in range(len(classes))}
    labels = []
    for line, label in written:
        first_word = label.partition(" ")[0]  # Kaggle's file goes on with boxes
        meanings = (find_class(label), find_class(first_word), places.get(label.removesuffix(".0")))
        if (number := next((number for number in meanings if number is not None), None)) is None:
            hint = f"; numbers count from 0 to {len(classes) - 1}" if label.isdecimal() and places else ""
            problem = f"'{label[:80]}' is no class of the training data{hint or suggestion(first_word, classes)}"
            raise InputError(f"{label_file}, line {line}: {problem}")
        labels.append(number)
    return Listing(folder, list(classes), names, labels)


def _rows(path: Path) -> list[tuple[int, list[str]]]:
    """Return the number and the cells of each line that has any."""
    try:
        if path.stat().st_size > _LARGEST_BYTES:
            raise InputError(f"{path} is over {_LARGEST_BYTES // 2**20} MiB, which is too large for a label file")
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise SettingError("label_file", f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason} at byte {error.start}); save it as that") from error
    rows = []
    for number, line in enumerate(text.splitlines(), start=1):
        parts = re.split("[\t,;|]", line)
        if cells := [cell for part in (parts if len(parts) > 1 else line.split(None, 1)) if (cell := _bare(part))]:
            rows.append((number, cells))
    return rows


def _bare(cell: str) -> str:
    return cell.strip().strip('"').strip()


def _by_name(rows: list[tuple[int, list[str]]], names: list[str], path: Path) -> list[tuple[int, str]]:
    """A line's class is the cell after the image's name, or before it if that is last. A header names no image."""
    keys = [folded(Path(name).stem) for name in names]
    if len(wanted := set(keys)) < len(keys):
        raise InputError(f"{path} names images without their folders and suffixes, so no two may share such a name")
    written: dict[str, tuple[int, str]] = {}
    for line, cells in rows:
        listed = [PurePosixPath(folded(cell).replace("\\", "/")) for cell in cells]
        named = [cell.name if cell.name in wanted else cell.stem for cell in listed]
        # Where images are named by numbers, an index or a class may look like one, so a name with a suffix goes first.
        places = sorted(
            (n for n, key in enumerate(named) if key in wanted), key=lambda n: not listed[n].suffix[1:].isalpha()
        )
        if places and len(cells) > 1:
            label = cells[places[0] + 1 if places[0] + 1 < len(cells) else places[0] - 1]
            earlier, before = written.setdefault(named[places[0]], (line, label))
            if label != before:
                raise InputError(f"{path}, line {line}: {cells[places[0]]} has another class than in line {earlier}")
    if missing := [name for name, key in zip(names, keys, strict=True) if key not in written]:
        raise InputError(f"{path} gives no class for {len(missing)} image(s), such as {missing[0]}; it needs {_FORMS}")
    return [written[key] for key in keys]


def _in_order(
    rows: list[tuple[int, list[str]]], names: list[str], path: Path, classes: Sequence[str]
) -> list[tuple[int, str]]:
    """A file of classes alone follows the order of the images' names."""
    if all(label.isdecimal() and label not in classes for _, (label,) in rows):
        # The development kit's ground truth is such a file, and its numbers are not in the order of the class folders.
        raise InputError(f"{path} holds only numbers, which do not say which class folder each means; give {_FORMS}")
    if len(rows) != len(names):
        raise InputError(f"{path} lists {len(rows)} classes for {len(names)} images; it needs {_FORMS}")
    if len({len(name) for name in names}) > 1:
        raise InputError(f"{path} lists classes alone, but the images' names have no one clear order; give {_FORMS}")
    return [(line, label) for line, (label,) in rows]
