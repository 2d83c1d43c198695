"""What a trained model records of the data that it was fitted to."""

from vega.config.node import Node
from vega.datasets.splits import Data
from vega.networks.layers import DataShape
from vega.problems.base import ProblemType
from vega.problems.choice import PROBLEM_KEY
from vega.registry import ClassType
from vega.registry.factory import is_users_name


def fitted_to(data: Data, shape: DataShape, problem: ProblemType, desc: Node | None) -> dict[str, object]:
    """Return what prediction needs besides the weights: the data's shape, preprocessing, problem and plug-ins."""
    preprocessing, stored_problem = data.preprocessing, problem.to_json()
    described = [node["type"].as_text for node in desc.walk() if "type" in node] if desc else []
    named = {
        ClassType.NETWORK: described,
        ClassType.MODEL: described,
        ClassType.PREPROCESSOR: [preprocessing["kind"]] if "kind" in preprocessing else [],
        ClassType.TRANSFORM: [entry["type"] for entry in preprocessing.get("transforms", ())],
        ClassType.PROBLEM: [stored_problem["type"]],
    }
    plugged_in = [[kind, name] for kind, names in named.items() for name in names if is_users_name(kind, name)]
    further = {"preprocessing": preprocessing, PROBLEM_KEY: stored_problem, "plugged_in": plugged_in}
    return shape.to_json() | {key: value for key, value in further.items() if value}
