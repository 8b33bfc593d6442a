"""A Griffe extension that gives mkdocstrings the docstrings that `document_keywords` completes."""

from typing import Any

import griffe


class RuntimeDocstrings(griffe.Extension):
    """Replaces a decorated function's docstring in the source with the imported function's."""

    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        if any(str(decorator.value) == "document_keywords" for decorator in func.decorators):
            func.docstring.value = griffe.dynamic_import(func.path).__doc__
