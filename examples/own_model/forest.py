"""A model that is no network: scikit-learn's random forest. It is stored as arrays, so loading it runs no pickle."""

import numpy as np

from vega import ClassFactory, ClassType, Estimator

SMOOTHING = 1e-3  # keeps the logarithm of a probability finite
LEAF = -1


@ClassFactory.register(ClassType.MODEL)
class Forest(Estimator):
    targets = ("class",)

    def __init__(self, trees: int = 50, depth: int = 8, min_leaf: int = 1):
        self.settings = {"n_estimators": trees, "max_depth": depth, "min_samples_leaf": min_leaf}

    def fit(self, data):
        from sklearn.ensemble import RandomForestClassifier

        forest = RandomForestClassifier(**self.settings, random_state=data.seed % 2**32)
        trees = [each.tree_ for each in forest.fit(data.inputs.reshape(len(data.inputs), -1), data.targets)]

        def stacked(name):  # a row for each tree, padded to the largest with nodes that are never reached
            rows = [getattr(tree, name) for tree in trees]
            return np.stack([np.resize(row, (max(map(len, rows)), *row.shape[1:])) for row in rows])

        self.state = {name: stacked(name) for name in ("children_left", "children_right", "feature", "threshold")}
        self.state["nodes"] = np.array([tree.node_count for tree in trees])
        # The training rows may lack a class, and the outputs must still have a column for each.
        self.state["votes"] = np.zeros((*self.state["feature"].shape, data.output_size), np.float32)
        self.state["votes"][..., forest.classes_] = stacked("value")[:, :, 0] / len(trees)
        # ONNX compares in float32. Rounding down sends every float32 input the way that scikit-learn sends it.
        exact, rounded = self.state["threshold"], self.state["threshold"].astype(np.float32)
        self.state["threshold"] = np.where(rounded > exact, np.nextafter(rounded, np.float32(-np.inf)), rounded)

    def predict(self, inputs):
        rows, state = inputs.reshape(len(inputs), -1), self.state
        tree = np.arange(len(state["nodes"]))
        node = np.zeros((len(rows), len(tree)), int)  # where each item is in each tree
        while (is_inner := state["children_left"][tree, node] != LEAF).any():
            values = np.take_along_axis(rows, state["feature"][tree, node].clip(0), 1)
            left, right = state["children_left"][tree, node], state["children_right"][tree, node]
            node = np.where(is_inner, np.where(values <= state["threshold"][tree, node], left, right), node)
        return np.log(state["votes"][tree, node].sum(1) + SMOOTHING)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state

    def cost(self):
        return {"parameters": int(self.state["nodes"].sum())}

    def to_onnx(self, path, sample):
        from onnx import TensorProto, helper, save

        state, classes = self.state, self.state["votes"].shape[2]
        tree, node = np.nonzero(np.arange(state["feature"].shape[1]) < state["nodes"][:, None])
        is_leaf = state["children_left"][tree, node] == LEAF
        leaf, label = np.nonzero(state["votes"][tree, node] * is_leaf[:, None])
        arrays = {"nodes_treeids": tree, "nodes_nodeids": node, "nodes_values": state["threshold"][tree, node]}
        for ours, theirs in [("feature", "feature"), ("children_left", "truenode"), ("children_right", "falsenode")]:
            arrays[f"nodes_{theirs}ids"] = state[ours][tree, node].clip(0)
        arrays |= {"target_treeids": tree[leaf], "target_nodeids": node[leaf], "target_ids": label}
        arrays["target_weights"] = state["votes"][tree[leaf], node[leaf], label]
        arrays["nodes_modes"] = np.where(is_leaf, "LEAF", "BRANCH_LEQ")
        forest = {name: array.tolist() for name, array in arrays.items()} | {"n_targets": classes}
        nodes = [
            helper.make_node("Flatten", ["input"], ["rows"]),
            helper.make_node("TreeEnsembleRegressor", ["rows"], ["votes"], domain="ai.onnx.ml", **forest),
            helper.make_node("Constant", [], ["smoothing"], value_float=SMOOTHING),
            helper.make_node("Add", ["votes", "smoothing"], ["smoothed"]),
            helper.make_node("Log", ["smoothed"], ["output"]),
        ]
        inputs = helper.make_tensor_value_info("input", TensorProto.FLOAT, ["batch", *sample.shape[1:]])
        outputs = helper.make_tensor_value_info("output", TensorProto.FLOAT, ["batch", classes])
        graph = helper.make_graph(nodes, "forest", [inputs], [outputs])
        opsets = [helper.make_opsetid("", 18), helper.make_opsetid("ai.onnx.ml", 3)]
        save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
