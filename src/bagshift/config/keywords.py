"""The base class of settings whose fields are also Python keywords and command-line options."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from bagshift.core.errors import InputError, raise_problems, suggest_name
from bagshift.core.settings import Settings, find_nested_model


class KeywordSettings(Settings):
    """Each field's description is its text in `--help` and in the Python reference."""

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Validate `keywords`, and name each invalid one as the front end does.

        Raises:
            InputError: a value is invalid. If only one is, `parameter` is its keyword.
        """
        try:
            return cls.model_validate(keywords)
        except ValidationError as validation_error:
            errors = [_to_input_error(cls, details) for details in validation_error.errors()]
        if len(errors) > 1:
            raise_problems([str(error) for error in errors])
        raise errors[0]


def _to_input_error(settings_class: type[Settings], details: ErrorDetails) -> InputError:
    location = details["loc"]
    if details["type"] == "extra_forbidden":
        name, location = str(location[-1]), location[:-1]
        valid_names = find_nested_model(settings_class, list(location)).model_fields
        message = f"unknown parameter {name!r}. {suggest_name(name, valid_names)}"
    elif details["type"] == "missing":
        message = "a value is required."
    elif details["type"] == "value_error":
        message = str(details["ctx"]["error"])
    else:
        message = f"{details['input']!r} is invalid. {details['msg']}."
    nested_keys = "".join(f"{key}: " for key in location[1:] if isinstance(key, str))
    return InputError(nested_keys + message, str(location[0]) if location else None)
