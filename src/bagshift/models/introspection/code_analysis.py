"""Hashes of code objects, and the names that they read and write."""

import ast
import copy
import dis
import inspect
import linecache
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import Any

from bagshift.core.hashing import hash_json

type FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

LAYOUT_OPCODES = {"NOP", "PUSH_NULL", "EXTENDED_ARG", "COPY_FREE_VARS", "RESUME", "NOT_TAKEN"}
"""Instructions that depend on line breaks, or on the scope in which a function is compiled."""
MUTATING_METHODS = {"append", "appendleft", "extend", "add", "insert", "setdefault"}
EXTERNAL_INPUT_GLOBALS = {"open", "input", "eval", "exec", "globals", "__import__"}
EXTERNAL_INPUT_NAMES = {
    *("environ", "getenv", "import_module", "load", "load_file", "loadtxt", "fromfile", "memmap"),
    *("read", "read_text", "read_bytes", "read_csv", "read_parquet", "File", "from_pretrained"),
    *("load_model", "urlopen", "requests", "httpx", "subprocess", "socket"),
}
"""Code that uses one of these has inputs that no fingerprint covers."""
RAW_MEMORY_ACCESSORS = {"data", "numpy", "storage", "untyped_storage", "data_ptr"}
"""A write through one of these does not increment the tensor's version counter."""
NON_ALIASING_ATTRIBUTES = {
    *("sum", "mean", "max", "min", "argmax", "any", "all", "norm", "item", "tolist", "clone"),
    *("copy", "size", "shape", "dtype", "device"),
}


@dataclass
class NameUsage:
    """The attributes, global variables and closure variables that some code uses, by name."""

    read: set[str] = field(default_factory=set)
    """Excludes a read that only updates the same name, as in `self.calls += 1`."""
    written: set[str] = field(default_factory=set)
    accumulated: set[str] = field(default_factory=set)
    """Containers that the code appends to, or stores into under a computed key."""
    has_external_input: bool = False

    @property
    def write_only(self) -> set[str]:
        """The names that are written and never read, such as call counters."""
        return self.written - self.read

    def add_code(self, code: CodeType, include_writes: bool = True) -> None:
        """Add the names in `code` and in the functions nested in it."""
        for nested_code in _walk_code(code):
            instructions = list(dis.get_instructions(nested_code))
            accesses = [
                instruction
                for instruction in instructions
                if instruction.opname.endswith(("_ATTR", "_GLOBAL", "_NAME", "IMPORT_FROM"))
                or (
                    instruction.opname.endswith("_DEREF") and instruction.argval in code.co_freevars
                )
            ]
            stores = {
                (access.argval, access.line_number)
                for access in accesses
                if access.opname.startswith(("STORE", "DELETE"))
            }
            self.read |= {
                access.argval
                for access in accesses
                if (access.argval, access.line_number) not in stores
            }
            self.read |= {value for value in _get_constants(nested_code) if isinstance(value, str)}
            if include_writes:
                self.written |= {name for name, _ in stores}
                self.accumulated |= set(_find_accumulated_names(instructions, accesses))
            self.has_external_input |= bool(EXTERNAL_INPUT_NAMES & set(nested_code.co_names))
        self.has_external_input |= bool(EXTERNAL_INPUT_GLOBALS & find_names(code, "LOAD_GLOBAL"))


def find_names(code: CodeType, opname: str) -> set[str]:
    """Return the arguments of the `opname` instructions in `code` and its nested functions."""
    return {
        instruction.argval
        for nested_code in _walk_code(code)
        for instruction in dis.get_instructions(nested_code)
        if instruction.opname == opname
    }


@lru_cache(maxsize=1024)
def may_write_raw_memory(code: CodeType) -> bool:
    """Whether `code` uses a `RAW_MEMORY_ACCESSORS` attribute, other than as in `x.data.sum()`."""
    for nested_code in _walk_code(code):
        instructions = [
            instruction
            for instruction in dis.get_instructions(nested_code)
            if instruction.opname != "CALL"
        ]
        for access, following in pairwise(instructions):
            if access.opname == "LOAD_ATTR" and access.argval in RAW_MEMORY_ACCESSORS:
                is_read = (
                    following.opname == "LOAD_ATTR" and following.argval in NON_ALIASING_ATTRIBUTES
                )
                if not is_read:
                    return True
    return False


def hash_bytecode(code: CodeType) -> str:
    """Hash the instructions and signature. The result is specific to the Python version."""
    instructions = [
        instruction
        for instruction in dis.get_instructions(code)
        if instruction.opname not in LAYOUT_OPCODES
    ]

    def get_index(offset: int) -> int:
        return sum(instruction.offset < offset for instruction in instructions)

    tokens: list[Any] = [code.co_varnames, code.co_argcount, code.co_kwonlyargcount]
    for instruction in instructions:
        argument = instruction.argval
        if instruction.jump_target is not None:
            argument = get_index(instruction.jump_target)
        elif isinstance(argument, CodeType):
            argument = hash_bytecode(argument)
        elif isinstance(argument, frozenset):
            argument = sorted(map(repr, argument))
        tokens.append([instruction.opname.replace("_DEREF", "_GLOBAL"), repr(argument)])
    return hash_json(tokens)


def hash_source(code: CodeType) -> str | None:
    """Hash the syntax tree of a function. Return None unless its source compiles to `code`."""
    compiled = _compile_source("".join(linecache.getlines(code.co_filename)))
    if compiled is None:
        return None
    tree, module_code = compiled
    bytecode_hash = hash_bytecode(code)
    if not any(
        candidate.co_firstlineno == code.co_firstlineno
        and hash_bytecode(candidate) == bytecode_hash
        for candidate in _walk_code(module_code)
    ):
        return None
    node = _find_function_node(tree, code)
    return None if node is None else hash_json(_normalize_source(node))


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


def _get_constants(code: CodeType) -> tuple[Any, ...]:
    return code.co_consts[bool(code.co_flags & inspect.CO_HAS_DOCSTRING) :]


def _find_accumulated_names(
    instructions: list[dis.Instruction], accesses: list[dis.Instruction]
) -> Iterator[str]:
    """Yield `name` for each `name.append(...)` and `name[variable] = ...`."""
    for previous, instruction in pairwise(instructions):
        if instruction.opname == "LOAD_ATTR" and instruction.argval in MUTATING_METHODS:
            if previous in accesses:
                yield previous.argval
        elif instruction.opname == "STORE_SUBSCR":
            # The container is the longest expression that starts where the subscript starts.
            keys = [
                (container.argval, key)
                for container, key in pairwise(instructions[: instructions.index(instruction)])
                if container in accesses and _get_span(container)[0] == _get_span(instruction)[0]
            ]
            for name, key in keys[-1:]:
                if key.opname not in ("LOAD_CONST", "LOAD_SMALL_INT"):
                    yield name


def _get_span(item: dis.Instruction | ast.AST) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return the (line, column) of the start and the end."""
    position: Any = item.positions if isinstance(item, dis.Instruction) else item
    return (
        (position.lineno or 0, position.col_offset or 0),
        (position.end_lineno or 0, position.end_col_offset or 0),
    )


@lru_cache(maxsize=32)
def _compile_source(source: str) -> tuple[ast.Module, CodeType] | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source), compile(source, "<source>", "exec", dont_inherit=True)
    except SyntaxError:
        return None


def _find_function_node(tree: ast.Module, code: CodeType) -> FunctionNode | None:
    """Return the innermost function that contains every instruction of `code`."""
    spans = [span for span in map(_get_span, dis.get_instructions(code)) if span[0] != span[1]]
    matches: list[FunctionNode] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first_line = min(part.lineno for part in (node, *node.decorator_list))
            if (node.name, first_line) == (code.co_name, code.co_firstlineno):
                return node
        elif isinstance(node, ast.Lambda) and code.co_name == "<lambda>":
            start, end = _get_span(node.body)
            if spans and all(start <= span[0] and span[1] <= end for span in spans):
                matches.append(node)
    return matches[-1] if matches else None


def _normalize_source(function: FunctionNode) -> Any:
    """Return the tree as JSON, without the name, decorators, docstrings and annotations."""
    function = copy.copy(function)
    if not isinstance(function, ast.Lambda):
        function.name, function.decorator_list = "", []

    def convert(node: Any) -> Any:
        if isinstance(node, list):
            return [
                convert(child)
                for child in node
                if not (isinstance(child, ast.Expr) and isinstance(child.value, ast.Constant))
            ]
        if not isinstance(node, ast.AST):
            return repr(node)
        # A field that a later Python adds is empty in code that an earlier one can run.
        fields = {
            name: convert(value)
            for name, value in ast.iter_fields(node)
            if value not in (None, []) and name not in ("annotation", "returns", "is_lazy")
        }
        return [type(node).__name__, fields]

    return convert(function)
