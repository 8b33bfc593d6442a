"""The calls that users make. The command line makes the same ones."""
