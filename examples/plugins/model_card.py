"""A pipe step. Returning nothing hands its input models on to the next step."""

from pathlib import Path

from vega import ClassFactory, ClassType, PipeStep


@ClassFactory.register(ClassType.PIPE_STEP)
class ModelCard(PipeStep):
    def __init__(self, title: str = "Model"):
        super().__init__()
        self.title = title

    def do(self):
        best = self.inputs[0]
        lines = [f"# {self.title}", *(f"- {name}: {value}" for name, value in best.performance.items())]
        Path(self.task.step_path, "card.md").write_text("\n".join(lines) + "\n")
