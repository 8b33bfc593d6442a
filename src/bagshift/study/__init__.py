"""The parameters and stages of a study."""
