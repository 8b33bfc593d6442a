"""Import of user code that is referenced as `module:object` or `path/to/file.py:object`."""

import ast
import importlib
import importlib.util
import inspect
import re
import sys
import sysconfig
from annotationlib import Format
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any

from bagshift.core.errors import InputError

IMPORT_PATH = re.compile(r"(?P<module>.+\.py|[\w.]+):(?P<name>[\w.]+)")


def get_source_file(reference: str) -> Path:
    """Return the path that `reference` names. It does not exist for an installed module."""
    module = reference.rpartition(":")[0]
    return Path(module if module.endswith(".py") else f"{module}.py").expanduser().absolute()


@contextmanager
def import_reference(reference: str) -> Iterator[Any]:
    """Yield the object that `reference` names, with its file's directory on `sys.path`.

    Raises:
        InputError: wrapping any exception from the import or from the block.
    """
    module_name, _, name = reference.rpartition(":")
    file = get_source_file(reference)
    if str(file.parent) not in sys.path:
        sys.path.insert(0, str(file.parent))
    importlib.invalidate_caches()
    alias = f"bagshift_plugin_{file.stem}"
    try:
        if file.is_file() or module_name.endswith(".py"):
            spec = importlib.util.spec_from_file_location(alias, file)
            assert spec is not None
            assert spec.loader is not None
            module = sys.modules[alias] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        else:
            module = importlib.import_module(module_name)
        yield attrgetter(name)(module)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Loading {reference} from {Path.cwd()} failed with {type(error).__name__}: {error}"
        ) from error
    finally:
        # cloudpickle serialises an unregistered module by value, so workers need not import it.
        sys.modules.pop(alias, None)


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature, even if an annotation names a `TYPE_CHECKING`-only import."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def find_source_dependencies(file: Path) -> list[Path]:
    """Return the files of the module's package, and of the local modules that it imports.

    A local module is a sibling of the package, or is in the working directory.
    """
    package = file
    while (package.parent / "__init__.py").is_file():
        package = package.parent
    is_installed = package.is_relative_to(sysconfig.get_path("purelib"))
    roots = [package.parent] if is_installed else [package.parent, Path.cwd()]
    source_files, module_names = {file}, [package.name.removesuffix(".py")]
    for name in module_names:  # The list grows as imports are discovered.
        for base in (root / name for root in roots):
            for path in filter(Path.is_file, [base.with_suffix(".py"), *base.rglob("*.py")]):
                source_files.add(path)
                if not is_installed:
                    module_names += sorted(find_imported_packages(path) - set(module_names))
    return sorted(source_files)


def find_imported_packages(path: Path) -> set[str]:
    """Return the top-level name of each module that the file imports."""
    try:
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
    except SyntaxError:
        return set()
    return {
        (getattr(node, "module", None) or alias.name).partition(".")[0]
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
