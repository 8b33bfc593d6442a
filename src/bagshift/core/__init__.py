"""Errors, hashing, atomic I/O, devices and other utilities that every package uses."""
