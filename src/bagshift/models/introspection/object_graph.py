"""Traversal of everything that a model references: layers, attributes, code and its variables."""

import inspect
import io
import logging
import random
import re
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial, partialmethod
from itertools import chain
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from bagshift.models.fingerprint import WEIGHTS_LABEL
from bagshift.models.introspection.code_analysis import NameUsage, find_names
from bagshift.models.introspection.code_origin import (
    get_module_file,
    is_library_file,
    is_library_name,
    is_third_party,
    is_user_class,
)
from bagshift.models.introspection.value_hashing import hash_value

type ObjectPath = tuple[str, ...]

SCALAR_TYPES = (
    *(NoneType, bool, int, float, complex, str, bytes, range, type(...), PurePath, re.Pattern),
    *(np.generic, np.dtype, torch.dtype, torch.device, torch.layout, torch.memory_format),
)
IGNORED_TYPES = (
    *(logging.Logger, io.TextIOWrapper, threading.Lock, type(threading.RLock()), RemovableHandle),
    *(random.Random, np.random.Generator, np.random.RandomState, torch.Generator),
    torch.optim.Optimizer,
)
"""Their state cannot change the outputs of a deterministic model."""
IGNORED_ATTRIBUTES = {*vars(nn.Module()), "_abc_impl", "_trainer", "_sklearn_version"}
"""Bookkeeping of torch, abc, Lightning and scikit-learn."""
IGNORED_METHODS = {"__init__", "__post_init__", "__repr__", "__annotate_func__", "__replace__"}
ENTRY_POINTS = {
    *("forward", "forward_features", "forward_head"),
    *("transform", "predict", "predict_proba", "decision_function"),
}
"""Methods that torch, scikit-learn or BagShift calls."""
MAX_OBJECT_COUNT, MAX_DEPTH = 200_000, 100
"""These bound the traversal of a function that references a large data structure."""


class ObjectGraph:
    """The values and the user code that are reachable from `root`.

    User code is any code outside the standard library, installed packages and BagShift. A method,
    or a member of a Python module, is reachable only if reachable code names it. An object can
    replace its `__dict__` in the traversal by defining `get_fingerprint_attributes()`.

    Args:
        root: a model, or any other object.
        skipped_paths: paths to omit, with everything below them.
        skipped_names: attribute and variable names to omit, except those of parameters.
        skipped_containers: names to omit if they hold a list, dictionary, set or deque.
    """

    def __init__(
        self,
        root: object,
        skipped_paths: Collection[ObjectPath] = (),
        skipped_names: Collection[str] = (),
        skipped_containers: Collection[str] = (),
    ) -> None:
        self.values: dict[ObjectPath, Any] = {}
        """A scalar, array or tensor for each leaf, and a description for each other object."""
        self.labels: dict[ObjectPath, str] = {}
        """The `Class.attribute` or variable name under which each path is reported."""
        self.code: dict[ObjectPath, CodeType] = {}
        self.modules: list[nn.Module] = []
        self.library_files: set[Path] = set()
        self.library_code: set[CodeType] = set()
        """The methods of third-party torch modules, except those for initialisation."""
        self.usage = NameUsage(read=set(ENTRY_POINTS))
        self.has_wrapped_callable = False
        self._has_opaque_object = False
        self._skipped_paths, self._skipped_names = skipped_paths, skipped_names
        self._skipped_containers = skipped_containers
        self._visited: dict[int, tuple[ObjectPath, object]] = {}
        """Holds each object too, so that its id is not reused."""
        self._queue: deque[tuple[ObjectPath, str, Any]] = deque([((), "model", root)])
        self._unreached: list[tuple[ObjectPath, str, Any]] = []
        """Methods and module members that no reachable code has named yet."""
        while self._queue:
            self._visit(*self._queue.popleft())
            if not self._queue:
                self._enqueue_reached_members()

    @property
    def is_complete(self) -> bool:
        """Whether every object could be inspected, and no code reads files or the environment."""
        return not self._has_opaque_object and not self.usage.has_external_input

    def hash_values(self) -> dict[ObjectPath, str]:
        """Return a hash of the current contents of each value, on whatever device it is."""
        return {path: hash_value(value) for path, value in self.values.items()}

    def _enqueue_reached_members(self) -> None:
        unreached, self._unreached = self._unreached, []
        for member in unreached:
            is_reached = not self.usage.read.isdisjoint((member[0][-1], "getattr"))
            (self._queue if is_reached else self._unreached).append(member)

    def _enqueue_members(self, path: ObjectPath, owner: str, members: Mapping[str, Any]) -> None:
        for name in sorted(members.keys() - IGNORED_ATTRIBUTES):
            if name not in self._skipped_names:
                self._queue.append(((*path, name), f"{owner}.{name}".lstrip("."), members[name]))

    def _visit(self, path: ObjectPath, label: str, value: Any) -> None:
        is_container = path and isinstance(value, list | dict | set | deque)
        if path in self._skipped_paths or (is_container and path[-1] in self._skipped_containers):
            return
        if len(self.values) >= MAX_OBJECT_COUNT or len(path) > MAX_DEPTH:
            self._has_opaque_object = True
            return
        self.labels[path] = label
        if isinstance(value, Tensor) or _is_scalar(value) or _is_numeric_array(value):
            self.values[path] = value
        elif id(value) in self._visited:
            self.values[path] = ("reference", self._visited[id(value)][0])
        else:
            # Whether two immutable or library objects are identical is an implementation detail.
            if not isinstance(value, tuple | frozenset | MethodType) and not is_library_name(value):
                self._visited[id(value)] = path, value
            try:
                self.values[path] = self._expand(path, label, value)
            except Exception:  # It cannot be pickled or inspected, as an ONNX Runtime session.
                self.values[path], self._has_opaque_object = type(value).__name__, True

    def _expand(self, path: ObjectPath, label: str, value: Any) -> Any:
        """Enqueue the parts of `value`, and return its description."""

        def enqueue(**parts: Any) -> None:
            self._queue.extend(((*path, name), label, part) for name, part in parts.items())

        if isinstance(value, IGNORED_TYPES):
            return "ignored"
        if isinstance(value, ModuleType):
            return self._expand_python_module(path, value)
        if isinstance(value, type):
            return self._expand_class(path, value, is_constructed=path[-1:] != ("__class__",))
        if isinstance(value, FunctionType):
            return self._expand_function(path, value)
        if isinstance(value, nn.Module):
            return self._expand_torch_module(path, value)
        match value:
            case MethodType():
                enqueue(__func__=value.__func__, __self__=value.__self__)
            case BuiltinFunctionType():
                if not is_library_name(value):
                    enqueue(__self__=value.__self__)
                return value.__name__
            case partial() | partialmethod():
                enqueue(func=value.func, args=value.args, keywords=value.keywords)
            case property():
                enqueue(fget=value.fget)
            case cached_property():
                enqueue(func=value.func)
            case _ if callable(value) and "__wrapped__" in dir(value):
                enqueue(__wrapped__=value.__wrapped__)
            case classmethod():
                enqueue(__func__=value.__func__)
            case Enum():
                enqueue(name=value.name, value=value.value, __class__=type(value))
            case _:
                return self._expand_instance(path, label, value, enqueue)
        return type(value).__name__

    def _expand_instance(
        self, path: ObjectPath, label: str, value: Any, enqueue: Callable[..., None]
    ) -> Any:
        class_name = type(value).__name__
        if type(value).__module__ != "builtins":
            enqueue(__class__=type(value))
        if isinstance(value, dict | list | tuple | set | frozenset | deque | np.ndarray):
            self._enqueue_members(path, class_name, getattr(value, "__dict__", {}))
            if isinstance(value, dict):
                items = {f"[{_format_key(key)}]": item for key, item in value.items()}
                enqueue(**items, __keys__=tuple(value))
                return class_name, tuple(items)
            elements = value.tolist() if isinstance(value, np.ndarray) else value
            if isinstance(value, set | frozenset):
                elements = sorted(value, key=_format_key)
            elif not isinstance(elements, Collection):  # A 0-dimensional array.
                elements = [elements]
            if all(map(_is_scalar, elements)):
                return class_name, tuple(elements)
            enqueue(**{f"[{index}]": element for index, element in enumerate(elements)})
            return class_name, len(elements)
        if all(base is object or is_user_class(base) for base in type(value).__mro__):
            state: Any = object.__getstate__(value)
            for members in state if isinstance(state, tuple) else [state]:
                self._enqueue_members(path, class_name, members or {})
            return class_name
        reduced = value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return reduced
        arguments, state, *iterators = [*list(reduced), None][1:]
        enqueue(__args__=arguments, __items__=[list(items) for items in iterators[:2] if items])
        if isinstance(state, dict) and all(isinstance(name, str) for name in state):
            self._enqueue_members(path, class_name, state)
        elif state is not None:
            enqueue(__state__=state)
        return class_name

    def _expand_torch_module(self, path: ObjectPath, module: nn.Module) -> Any:
        self.modules.append(module)
        if isinstance(original := module._modules.get("_orig_mod"), nn.Module):  # torch.compile
            return self._expand_torch_module(path, original)
        self._queue.append(((*path, "__class__"), "layers", type(module)))
        class_name, children = type(module).__name__, dict(module._modules.items())
        if hasattr(type(module), "get_fingerprint_attributes"):
            attributes = type(module).get_fingerprint_attributes(module)  # type: ignore[attr-defined]
            self.has_wrapped_callable |= "function" in attributes
        else:
            attributes = {} if isinstance(module, nn.Dropout) else vars(module)
        self._enqueue_members(path, class_name, attributes)
        buffers = {
            name: buffer
            for name, buffer in module._buffers.items()
            if name not in self._skipped_names
        }
        for name, tensor in chain(module._parameters.items(), buffers.items()):
            if tensor is not None:
                self._queue.append(((*path, name), WEIGHTS_LABEL, tensor))
        self._queue.extend(((*path, name), "layers", child) for name, child in children.items())
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        self._queue.append(((*path, "__hooks__"), "forward hooks", hooks))
        return class_name, tuple(children)

    def _expand_class(self, path: ObjectPath, cls: type, is_constructed: bool) -> Any:
        """The effect of `__init__` on an existing instance is in its attributes."""
        library_bases = [base for base in cls.__mro__ if not is_user_class(base)]
        for base in library_bases:
            self._add_library_file(get_module_file(base.__module__), base.__module__)
            if is_third_party(base.__module__) and issubclass(base, nn.Module):
                for name, member in vars(base).items():
                    if isinstance(member, FunctionType) and not re.search("init|reset", name):
                        self.library_code.add(inspect.unwrap(member).__code__)
        user_bases = [base for base in cls.__mro__ if base not in library_bases]
        for base in user_bases:
            base_path, members = (*path, base.__name__), {}
            for name, member in sorted(vars(base).items()):
                is_method = callable(member) or hasattr(member, "__get__")
                if name.startswith("__") and name.endswith("__"):
                    if isinstance(member, FunctionType) and (
                        name not in IGNORED_METHODS or (is_constructed and name.endswith("init__"))
                    ):
                        members[name] = member
                elif not is_method or any(hasattr(other, name) for other in library_bases):
                    members[name] = member
                elif type(member).__name__ not in ("member_descriptor", "_tuplegetter"):
                    self._unreached.append(((*base_path, name), f"{base.__name__}.{name}", member))
            self._enqueue_members(base_path, base.__name__, members)
        return tuple(base.__name__ for base in (*user_bases, library_bases[0]))

    def _expand_function(self, path: ObjectPath, function: FunctionType) -> Any:
        code, variables = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable is not assigned yet.
                variables[name] = cell.cell_contents
        variables.pop("__class__", None)
        if is_library_file(code.co_filename):
            self._add_library_file(code.co_filename, function.__module__ or "")
            if not is_library_name(function):
                wrapped = getattr(function, "__wrapped__", None)
                self._enqueue_members(path, "", {"__wrapped__": wrapped} if wrapped else variables)
            return function.__name__
        self.code[path] = code
        self.usage.add_code(code, include_writes=not code.co_name.endswith("init__"))
        for name in find_names(code, "LOAD_GLOBAL") & function.__globals__.keys():
            variables[name] = function.__globals__[name]
        package = function.__globals__.get("__package__")
        for name in find_names(code, "IMPORT_NAME"):
            variables[f"import {name}"] = sys.modules.get(name) or sys.modules.get(
                f"{package}.{name}".rstrip(".")
            )
        parameters = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(parameters, reversed(function.__defaults__ or ()), strict=False))
        self._enqueue_members(path, "", variables)
        self._enqueue_members((*path, "()"), "", defaults | (function.__kwdefaults__ or {}))
        self._enqueue_members((*path, "__dict__"), "", vars(function))
        return "function"

    def _expand_python_module(self, path: ObjectPath, module: ModuleType) -> str:
        file = vars(module).get("__file__")
        if is_library_name(module):
            self._add_library_file(file, module.__name__)
            return module.__name__
        self._unreached += [
            ((*path, name), name, member)
            for name, member in sorted(vars(module).items())
            if not name.startswith("__") and name not in self._skipped_names
        ]
        return "module"

    def _add_library_file(self, file: str | None, module_name: str) -> None:
        if is_third_party(module_name) and file and Path(file).is_file():
            self.library_files.add(Path(file))


def _is_scalar(value: object) -> bool:
    return isinstance(value, SCALAR_TYPES)


def _is_numeric_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and not value.dtype.hasobject


def _format_key(key: object) -> str:
    return re.sub(r" at 0x\w+", "", repr(key))
