"""Simulated cohorts."""
