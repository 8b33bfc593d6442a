"""The built-in MIL architectures."""
