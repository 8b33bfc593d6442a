"""Objectives, the Lightning module and the sweep."""
