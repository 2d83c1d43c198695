"""The flags and arguments that several commands take."""

from pathlib import Path
from typing import Annotated

from vega.cli.output import argument, option, switch

File = Annotated[Path, argument("The pipeline file, in YAML, JSON or Python.")]
TaskDir = Annotated[Path, argument("The folder that a run wrote, such as tasks/NAME.")]
TaskId = Annotated[str | None, option("ID", "Name the task. [default: the time]", "-t", "--task-id", "--task_id")]
Output = Annotated[str | None, option("DIR", "Keep tasks here. [default: ./tasks]", "--output", "--ckpt_save_dir")]
Workers = Annotated[int | None, option("N", "Run this many trials at once.")]
Seed = Annotated[int | None, option("N", "Seed all of the task's randomness with this number.")]
Budget = Annotated[str | None, option("TIME", "Fit the whole run into this time, such as 30m or 8h.")]
Assignments = Annotated[
    list[str] | None, option("KEY=VALUE", "Override a setting, as in train.trainer.epochs=5. Repeatable.", "--set")
]
Strict = Annotated[bool, switch("Treat unknown keys in the file as errors, not warnings.", "--strict")]
DataUrl = Annotated[str | None, option("URL", "Read every step's data from here.", "--data_url", "--data-url")]
DataDir = Annotated[
    str | None, option("DIR", "Where --data_url is cached, or without it the data.", "--data_dir", "--data-dir")
]
TrainUrl = Annotated[str | None, option("URL", "Keep a backup of the task here.", "--train_url", "--train-url")]
Device = Annotated[
    str | None, option("NAME", "Train on Ascend, GPU, MPS or CPU.", "--device_target", "--device-target")
]
Resume = Annotated[bool, switch("Continue the task named by -t, or extend it.", "-r", "--resume")]
FromStep = Annotated[str | None, option("NAME", "Resume, but run this step and later ones again.")]
RetryFailed = Annotated[bool, switch("Resume, and run the failed trials again.", "--retry-failed")]
AcceptCodeChanges = Annotated[bool, switch("Allow changed code on resuming.", "--accept-code-changes")]

# Those of `vega fit` and `vega init`.
Data = Annotated[Path, argument("A folder of images, a table, a folder of tables or a click log.")]
Targets = Annotated[list[str] | None, option("COLUMN", "The column to predict. Repeat it for labels.", "--target")]
FitBudget = Annotated[str | None, option("TIME", "Finish within this time, such as 5m. [default: chosen]")]
MaxParameters = Annotated[str | None, option("N", "The model's most parameters, such as 300k.")]
MaxSize = Annotated[str | None, option("SIZE", "The ONNX file's largest size, such as 2MB.")]
MaxLatency = Annotated[str | None, option("TIME", "Its longest time for one item on one thread, such as 5ms.")]
Metric = Annotated[str | None, option("NAME", "Choose the model by this metric, such as accuracy.")]
Problem = Annotated[
    str | None, option("KIND", "classification, regression, multilabel, segmentation, detection or super-resolution.")
]
Group = Annotated[str | None, option("COLUMN", "Keep each group in one split. For class folders, give a pattern.")]
Test = Annotated[Path | None, option("PATH", "The test data, if it is not inside DATA.")]
IgnoreValue = Annotated[str | None, option("N", "The value or the color in masks that marks unlabeled pixels.")]
Scale = Annotated[int | None, option("N", "For super-resolution: by how much to enlarge, from 2 to 4.")]
FitAssignments = Annotated[
    list[str] | None, option("KEY=VALUE", "Set a key of the dataset, or a dotted one of the file. Repeatable.", "--set")
]
