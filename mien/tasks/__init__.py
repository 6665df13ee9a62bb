"""Everything that depends on the kind of target. Tasks use NumPy only."""

from typing import Any, Literal

from mien.tasks.base import Task
from mien.tasks.classification import ClassificationTask
from mien.tasks.detection import DetectionTask
from mien.tasks.distribution import DistributionTask
from mien.tasks.multilabel import MultilabelTask
from mien.tasks.ordinal import OrdinalTask
from mien.tasks.regression import RegressionTask
from mien.tasks.targets import TargetTask

TaskName = Literal["classification", "regression", "ordinal", "multilabel", "distribution"]

CLASSIFICATION, DETECTION = ClassificationTask(), DetectionTask()
REGRESSION, ORDINAL = RegressionTask(), OrdinalTask()
MULTILABEL, DISTRIBUTION = MultilabelTask(), DistributionTask()
TARGET_TASKS: dict[str, TargetTask] = {
    task.name: task for task in (REGRESSION, ORDINAL, MULTILABEL, DISTRIBUTION)
}
TASKS: dict[str, Task[Any]] = {task.name: task for task in (CLASSIFICATION, DETECTION)}
TASKS.update(TARGET_TASKS)
