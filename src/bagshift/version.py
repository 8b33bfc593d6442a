"""The installed version, which pyproject.toml declares."""

from importlib import metadata

__version__ = metadata.version("bagshift")
