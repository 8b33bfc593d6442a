"""Distinguishes the user's code from that of Python, installed packages and BagShift."""

import sys
import sysconfig
from functools import cache
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, ModuleType, NoneType

CORE_PACKAGES = {"bagshift", "torch", "numpy", *sys.stdlib_module_names}
STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


def is_third_party(module_name: str) -> bool:
    """Whether a library module is outside the standard library, BagShift, torch and NumPy."""
    return module_name.partition(".")[0] not in CORE_PACKAGES


def get_module_file(module_name: str) -> str | None:
    return getattr(sys.modules.get(module_name), "__file__", None)


@cache
def is_library_file(file: str) -> bool:
    path = Path(file)
    return (
        file.startswith("<frozen ")
        or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        or path.is_relative_to(STANDARD_LIBRARY)
        or path.is_relative_to(Path(__file__).parents[2])
    )


def _is_library_module(module_name: str) -> bool:
    if file := get_module_file(module_name):
        return module_name != "__main__" and is_library_file(file)
    return not is_third_party(module_name)


def is_user_class(cls: type) -> bool:
    return not _is_library_module(cls.__module__)


def is_library_name(value: object) -> bool:
    """Whether `value` is a module, class or function of a library, which its name identifies."""
    if isinstance(value, ModuleType):
        return _is_library_module(value.__name__)
    if isinstance(value, type):
        return not is_user_class(value)
    if isinstance(value, BuiltinFunctionType):
        return isinstance(value.__self__, ModuleType | type | NoneType)
    if isinstance(value, FunctionType) and is_library_file(value.__code__.co_filename):
        exported = getattr(sys.modules.get(value.__module__), value.__name__, None)
        return exported is value and _is_library_module(value.__module__)
    return False
