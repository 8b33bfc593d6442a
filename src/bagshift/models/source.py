"""The source code of a user's module, which a checkpoint stores in place of a pickle."""

import atexit
import copy
import importlib.util
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager
from dataclasses import asdict, dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, Self

from bagshift.core.errors import InputError
from bagshift.core.hashing import hash_json
from bagshift.core.import_utils import (
    find_imported_packages,
    find_source_dependencies,
    get_signature,
    get_source_file,
    import_reference,
)
from bagshift.core.parameters import Parameter
from bagshift.models.introspection.code_origin import is_library_file

_directories: dict[str, Path] = {}
"""By digest, where each source was written. Tracebacks and fingerprints read the files later."""


@dataclass(frozen=True)
class ModuleSource:
    """A snapshot of the code that builds a module.

    Attributes:
        reference: the factory, as `file.py:name` within `files` or as `package.module:name`.
        arguments: its keywords, as JSON values.
        files: the text of its package and of the local modules that it imports, by relative path.
            Empty for an installed package.
    """

    reference: str
    arguments: dict[str, Any]
    files: dict[str, str] = field(repr=False)

    @classmethod
    def from_reference(cls, reference: str, arguments: Mapping[str, Any]) -> Self:
        """Read the files that `reference` needs. `arguments` must be JSON values."""
        module_name, _, name = reference.rpartition(":")
        file, files = find_module_file(reference), {}
        if file is not None and not is_library_file(str(file)):
            paths, working_directory = find_source_dependencies(file), Path.cwd().resolve()
            if file == get_source_file(reference).resolve():
                root = next(p for p in file.parents if not (p / "__init__.py").is_file())
                root = working_directory if root.is_relative_to(working_directory) else root
                module_name = file.relative_to(root).as_posix()
            else:
                root = file.parents[module_name.count(".") + (file.stem == "__init__")]
            for path in paths:
                relative = path.relative_to(
                    root if path.is_relative_to(root) else working_directory
                )
                files[relative.as_posix()] = path.read_bytes().decode(errors="surrogateescape")
        return cls(f"{module_name}:{name}", json.loads(json.dumps(arguments)), files)

    @property
    def digest(self) -> str:
        return hash_json(asdict(self))

    def write(self, directory: Path) -> None:
        """Write `files` under `directory`."""
        for name, text in self.files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(text.encode(errors="surrogateescape"))

    def is_written_in(self, directory: Path) -> bool:
        """Return whether `directory` holds each of `files`, unmodified."""
        return all(
            (path := directory / name).is_file()
            and path.read_bytes() == text.encode(errors="surrogateescape")
            for name, text in self.files.items()
        )

    def list_imports(self) -> set[str]:
        """Return the top-level names of the imported modules that `files` does not hold."""
        directory = self._get_directory()
        names = {name for path in self.files for name in find_imported_packages(directory / path)}
        return (names | {self.reference.partition(":")[0].partition(".")[0]}) - self._module_names

    def build(self) -> Any:
        """Run the code, in a directory that holds only `files`, and return the factory's result.

        Raises:
            InputError: if that fails, as it does for a factory that reads a file of weights.
        """
        try:
            with chdir(directory := self._get_directory()), self._isolate_imports(directory):
                return copy.deepcopy(call_factory(self.reference, copy.deepcopy(self.arguments)))
        except InputError as error:
            cause = error.__cause__ or error
            raise InputError(
                f"{self.reference} cannot be built from its source code alone "
                f"({type(cause).__name__}: {cause}). Name a class or a function that reads no "
                f"file, with its keywords as {Parameter('model_args')} and its state_dict as "
                f"{Parameter('weights')}."
            ) from error

    @property
    def _module_names(self) -> set[str]:
        """The top-level names that `files` defines, including the siblings of the main file."""
        main_directory = Path(self.reference.rpartition(":")[0]).parent
        return {
            path.relative_to(root).parts[0].removesuffix(".py")
            for path in map(Path, self.files)
            for root in (Path(), main_directory)
            if path.is_relative_to(root)
        } - sys.stdlib_module_names

    def _get_directory(self) -> Path:
        if (digest := self.digest) not in _directories:
            self.write(directory := Path(tempfile.mkdtemp(prefix="bagshift-source-")))
            atexit.register(shutil.rmtree, directory, ignore_errors=True)
            _directories[digest] = directory
        return _directories[digest]

    @contextmanager
    def _isolate_imports(self, directory: Path) -> Iterator[None]:
        """Import from `directory` in the block, even if another version is already imported."""
        names = self._module_names

        def remove_modules() -> dict[str, Any]:
            matches = [name for name in list(sys.modules) if name.partition(".")[0] in names]
            return {name: sys.modules.pop(name) for name in matches}

        hidden_modules, original_path = remove_modules(), sys.path
        sys.path = [str(directory), *original_path]
        try:
            yield
        finally:
            remove_modules()
            sys.modules.update(hidden_modules)
            sys.path = original_path


def call_factory(reference: str, arguments: Mapping[str, Any]) -> Any:
    """Import `reference`, and return it if it is a module's instance, or else call it.

    Raises:
        InputError: if it does not take `arguments`, fails, or returns no model.
    """
    from torch import nn  # A study lists source files without importing torch.

    with import_reference(reference) as factory:
        if isinstance(factory, nn.Module) and not arguments:
            return factory
        try:
            get_signature(factory).bind(**arguments)
        except TypeError as error:
            raise InputError(
                f"{reference} must be a function or a class that returns the model, and takes "
                f"{Parameter('model_args')} as its keywords: {error}."
            ) from None
        created = factory(**arguments)
    if not callable(created):
        raise InputError(f"{reference} returned {type(created).__name__}. Return the model.")
    return created


def find_module_file(reference: str) -> Path | None:
    """Return the file of the module that `reference` names, or None. It imports nothing."""
    file, module_name = get_source_file(reference), reference.rpartition(":")[0]
    if file.is_file() or module_name.endswith(".py"):
        return file.resolve()
    package, *parts = module_name.split(".")
    spec = PathFinder.find_spec(package, [str(Path.cwd()), *sys.path])
    if spec is None and package and package not in sys.modules:
        spec = importlib.util.find_spec(package)  # An editable installation has its own finder.
    spec = spec or getattr(sys.modules.get(package), "__spec__", None)
    if spec is None:
        return None
    bases = [Path(location, *parts) for location in spec.submodule_search_locations or ()]
    candidates = [
        path for base in bases for path in (base / "__init__.py", base.with_suffix(".py"))
    ]
    return next(
        (path.resolve() for path in candidates or [Path(spec.origin or "")] if path.is_file()), None
    )
