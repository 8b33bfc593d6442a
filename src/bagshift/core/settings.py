"""The pydantic base class of all settings, which reports validation errors as `InputError`."""

from collections.abc import Mapping
from typing import Annotated, Any, Self, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from bagshift.core.errors import InputError, format_problems, suggest_name


def _check_unique(values: tuple[Any, ...]) -> tuple[Any, ...]:
    if len(set(values)) < len(values):
        raise ValueError("a value appears twice.")
    return values


Unique = AfterValidator(_check_unique)
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$"
Name = Annotated[str, Field(pattern=NAME_PATTERN)]
"""A string that is safe as a directory name and in MLflow queries."""


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any], source: str = "") -> Self:
        """Validate `values`, and raise one `InputError` that lists every problem.

        Args:
            values: the raw settings.
            source: a prefix for each message, such as a file name.
        """
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = []
            for problem in error.errors():
                *parents, key = problem["loc"] or ("",)
                name = ".".join(map(str, problem["loc"]))
                if problem["type"] == "extra_forbidden":
                    valid_keys = find_nested_model(cls, parents).model_fields
                    message = f"unknown parameter {name!r}. {suggest_name(str(key), valid_keys)}"
                elif problem["type"] == "value_error":
                    message = f"{name}: {problem['ctx']['error']}".removeprefix(": ")
                else:
                    message = f"{name} is {problem['input']!r}. {problem['msg']}."
                problems.append(f"{source}: {message}" if source else message)
            raise InputError(format_problems(problems)) from None


def find_nested_model(model: type[BaseModel], path: list[int | str]) -> type[BaseModel]:
    """Return the nested model at `path`, looking through lists, mappings and optionals."""
    for name in path:
        if name in model.model_fields:
            candidates = [model.model_fields[str(name)].annotation]
            for candidate in candidates:
                if isinstance(candidate, type) and issubclass(candidate, BaseModel):
                    model = candidate
                candidates.extend(get_args(candidate))
    return model
