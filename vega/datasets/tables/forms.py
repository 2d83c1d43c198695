"""How a column was written in the training table. It is stored with the model, and further tables are read by it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from vega.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Form:
    """The form of one column. Dates count in days since 1970.

    The kind `unrecorded` is a number or a date of a model that stores no forms, so each file has to show its own.
    """

    kind: Literal["number", "date", "category", "unrecorded"]
    decimal: Literal[".", ","] | None = None
    unit: str | None = None  # a currency, a percent sign or a unit of measure; the values are counted in it
    date_format: str | None = None
    # The range of the values. It only ever decides between two readings of a cell.
    least: float | None = None
    most: float | None = None

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}


CATEGORY, UNRECORDED = Form(kind="category"), Form(kind="unrecorded")


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The columns that a model takes, in their order, and what it predicts: one of `classes`, or else a quantity."""

    inputs: dict[str, Form]
    target: Form = UNRECORDED
    classes: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        """Return the layout's part of a model's preprocessing."""
        forms = {name: form.to_json() for name, form in self.inputs.items()}
        answers = {"classes": self.classes} if self.classes else {"target_form": self.target.to_json()}
        return {"order": list(self.inputs), "forms": forms, **answers}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Layout":
        """Return the layout that a model's preprocessing describes."""
        forms = dict.fromkeys(stored.get("numeric", ()), UNRECORDED.to_json())
        forms |= dict.fromkeys(stored.get("categorical", ()), CATEGORY.to_json()) | stored.get("forms", {})
        classes = stored.get("classes", [])
        try:
            # The order is stored apart, since tools may sort a JSON file's keys.
            inputs = {name: forms[name] for name in stored["order"]}
            target = CATEGORY.to_json() if classes else stored.get("target_form", UNRECORDED.to_json())
            return _LAYOUT.validate_python({"inputs": inputs, "target": target, "classes": classes})
        except KeyError as error:
            raise InputError(f"the model's `preprocessing` is damaged: it lacks {error}") from error
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"][1:]))
            raise InputError(f"the model's `preprocessing` is damaged at '{place}': {first['msg']}") from error


_LAYOUT = TypeAdapter(Layout)
