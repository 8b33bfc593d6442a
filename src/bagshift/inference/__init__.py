"""Inference over a cohort: input validation, the runner, and its `Predictions`."""
