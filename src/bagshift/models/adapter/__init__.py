"""The adapter that runs a user's torch module or function as a `MILModel`."""
