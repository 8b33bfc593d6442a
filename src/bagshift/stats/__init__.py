"""Metrics on weighted slides, and the patient bootstrap that supplies the weights."""
