"""The schema of audit results, and their serialisation."""
