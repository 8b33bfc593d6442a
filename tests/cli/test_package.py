"""The names that `import bagshift` provides."""

import inspect
import subprocess
import sys
from annotationlib import Format
from importlib.metadata import version

import pytest

import bagshift
from bagshift.analyses.certificates import Certificate
from bagshift.early_exit.predictor import Answer
from bagshift.early_exit.rule import Rule
from bagshift.models.base import MILModel
from bagshift.report.heatmaps import Heatmap
from bagshift.report.monitoring import MonitorResult
from bagshift.report.results import ComparisonResult, ScanResult
from bagshift.selection.base import Selector
from bagshift.slides.extraction import Extraction

PUBLIC_OBJECTS = [getattr(bagshift, name) for name in bagshift.__all__ if name != "__version__"]
RETURNED_CLASSES = [
    Answer,
    Certificate,
    ComparisonResult,
    Extraction,
    Heatmap,
    MILModel,
    MonitorResult,
    Rule,
    ScanResult,
    Selector,
]


def test_the_version_is_the_installed_version():
    assert bagshift.__version__ == version("bagshift")


def test_dir_lists_only_public_names():
    assert dir(bagshift) == sorted(bagshift.__all__)
    assert {"audit", "extract"} <= set(dir(bagshift))
    assert all(map(callable, PUBLIC_OBJECTS))


def test_importing_the_package_imports_no_submodule():
    script = "import sys, bagshift; print([name for name in sys.modules if 'bagshift' in name])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "['bagshift']\n"


def test_every_returned_class_is_checked():
    checked_names = {value.__name__ for value in (*PUBLIC_OBJECTS, *RETURNED_CLASSES)}
    for function in filter(inspect.isfunction, PUBLIC_OBJECTS):
        annotation = inspect.signature(function, annotation_format=Format.STRING).return_annotation
        returned_classes = [function.__globals__.get(name) for name in annotation.split(" | ")]
        for returned in filter(inspect.isclass, returned_classes):
            assert returned.__name__ in checked_names or "bagshift" not in returned.__module__


@pytest.mark.parametrize(
    "value", [*PUBLIC_OBJECTS, *RETURNED_CLASSES], ids=lambda value: value.__name__
)
def test_signature_resolves_every_annotation(value):
    methods = [
        method
        for name, method in inspect.getmembers(value, callable)
        if not name.startswith("_")
        and str(getattr(method, "__module__", "")).startswith("bagshift")
    ]
    unresolved = {}
    for function in (value, *methods):
        try:
            inspect.signature(function)
        except NameError as error:
            unresolved[function.__qualname__] = error.name
    assert unresolved == {}
