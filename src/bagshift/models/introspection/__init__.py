"""Inspection of user code, and of the objects that a model references."""
