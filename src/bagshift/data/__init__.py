"""Bags, cohorts, and the readers of users' files."""
