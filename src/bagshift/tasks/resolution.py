"""Resolve the task of a model and a cohort. An ambiguous task is an error, never a guess."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from bagshift.core.errors import InputError, format_count, suggest_name
from bagshift.core.parameters import Parameter
from bagshift.data.cohort import Cohort
from bagshift.data.tables.labels import is_index, resolve_classes
from bagshift.tasks.base import Task
from bagshift.tasks.classification import NO_CLASS_NAME, SigmoidPerClass, make_classification_task
from bagshift.tasks.embeddings import Embedding
from bagshift.tasks.regression import Regression
from bagshift.tasks.survival import Survival

if TYPE_CHECKING:
    from bagshift.models.base import MILModel

TASKS_WITHOUT_CLASSES: dict[str, Callable[[], Task]] = {
    "regression": Regression,
    "survival": Survival,
    "embedding": Embedding,
}
CLASSIFICATION_KINDS = ("classification", "binary", "multiclass", "ordinal")
PLAUSIBLE_CLASS_COUNTS = range(2, 21)
"""Without labels, fewer outputs may be a value, and more an embedding."""


def infer_cohort_task(cohort: Cohort) -> Task:
    """Return the task of a model that is to be trained on `cohort`."""
    if cohort.task_name in TASKS_WITHOUT_CLASSES:
        return TASKS_WITHOUT_CLASSES[cohort.task_name]()
    return make_classification_task(
        resolve_classes(cohort.label_values(), cohort.classes, None, None), cohort.ordinal
    )


def find_declared_task(model: MILModel, cohort: Cohort, task: str | Task | None) -> Task | None:
    """Return the task that `task`, `cohort` or the checkpoint declares.

    Returns:
        None for classification, and if nothing declares a task. See `infer_classification_task`.

    Raises:
        InputError: if `task` is unknown, or if the declarations disagree.
    """
    if isinstance(task, Task):
        return task
    if task is not None and task not in (names := [*CLASSIFICATION_KINDS, *TASKS_WITHOUT_CLASSES]):
        raise InputError(f"there is no task {task!r}. {suggest_name(task, names)}", "task")
    card = model.card
    if card.embeds and "embedding" not in (task, cohort.task_name):
        raise InputError(
            "A retrieval encoder predicts no classes. Audit it in its study, or give "
            f"{Parameter('task', 'embedding')}."
        )
    model_kind = card.task or ("classification" if card.classes else None)
    kinds = sorted(
        {
            "classification" if kind in CLASSIFICATION_KINDS else kind
            for kind in (task, cohort.task_name, model_kind)
            if kind
        }
    )
    if len(kinds) > 1:
        raise InputError(
            f"The model and {Parameter('task')} disagree on the task: {' or '.join(kinds)}. Leave "
            f"{Parameter('task')} out, or correct it."
        )
    if kinds and kinds[0] in TASKS_WITHOUT_CLASSES:
        return TASKS_WITHOUT_CLASSES[kinds[0]]()
    return None


def infer_classification_task(
    model: MILModel, cohort: Cohort, task: str | None, output_count: int
) -> Task:
    """Return the classification task of a model with `output_count` raw outputs.

    Raises:
        InputError: if nothing shows that the outputs are logits, or the classes do not fit them.
    """
    card, labels, kind = model.card, cohort.label_values(), task or cohort.task_name
    evidence = [labels, kind, cohort.classes, cohort.ordinal, card.classes, card.threshold]
    evidence += [model.n_outputs, getattr(model, "returns_probabilities", None)]
    if not any(evidence) and output_count not in PLAUSIBLE_CLASS_COUNTS:
        kinds = ("regression", "survival") if output_count == 1 else ("embedding",)
        alternatives = " or ".join(str(Parameter("task", kind)) for kind in kinds)
        raise InputError(
            f"{card.name} gives {format_count(output_count, 'output')}, and without labels nothing "
            f"says what they mean. Give {Parameter('task', 'classification')} if they are logits, "
            f"or else {alternatives}."
        )
    if card.output_thresholds or getattr(model, "sigmoids", False):
        return _make_sigmoid_task(cohort, card.classes, output_count)
    classes = resolve_classes(labels, cohort.classes, card.classes, max(output_count, 2))
    if kind == "binary" and len(classes) != 2:
        raise InputError(
            f"{card.name} predicts {len(classes)} classes, so not {Parameter('task', 'binary')}."
        )
    return make_classification_task(classes, cohort.ordinal or card.ordinal or kind == "ordinal")


def _make_sigmoid_task(
    cohort: Cohort, model_classes: tuple[str, ...] | None, output_count: int
) -> Task:
    """A class name or label beyond `output_count` names the case in which no output is positive."""
    declared, labels = cohort.classes, cohort.label_values()
    if declared and len(declared) == output_count + 1:
        classes = resolve_classes([], declared[:-1], model_classes, output_count)
        return SigmoidPerClass((*classes, declared[-1]))
    classes = resolve_classes(labels, declared, model_classes, output_count)
    has_extra_label = is_index(classes[0]) and str(output_count) in labels
    return SigmoidPerClass((*classes, str(output_count) if has_extra_label else NO_CLASS_NAME))
