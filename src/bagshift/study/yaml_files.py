"""Reading YAML, and writing it with the comments of a template."""

import io
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.comments import CommentedMap, CommentedSeq

from bagshift.core.errors import InputError


def read_yaml(path: Path) -> dict[str, Any]:
    """Parse YAML 1.2, as DVC does: 1e-4 is a number, and a key that appears twice is an error."""
    try:
        content = YAML(typ="safe", pure=True).load(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a mapping of keys to values.")
    return content


def format_yaml(values: dict[str, Any], template: str = "") -> str:
    """Return `template` with its values replaced by `values`, keeping its comments and order."""
    yaml, text = YAML(), io.StringIO()
    yaml.width = 10_000
    yaml.representer.add_representer(
        type(None), lambda dumper, _: dumper.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    yaml.dump(_update_section(yaml.load(template) or CommentedMap(), values), text)
    return text.getvalue()


def _update_section(section: CommentedMap, values: dict[str, Any]) -> CommentedMap:
    for key in [key for key in section if key not in values]:
        del section[key]
    for key, value in values.items():
        current = section.get(key)
        if isinstance(current, CommentedMap) and not current.fa.flow_style() and value:
            _update_section(current, value)
        elif key not in section or current != value:
            # Flow style, because ruamel attaches the next key's comment to this value.
            section[key] = _to_flow_style(value)
    return section


def _to_flow_style(value: Any) -> Any:
    if isinstance(value, dict | list):
        value = CommentedMap(value) if isinstance(value, dict) else CommentedSeq(value)
        value.fa.set_flow_style()
    return value
