"""Selectors, which choose the rows of a bag that a model receives."""
