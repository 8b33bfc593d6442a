"""The audit, and one module for each analysis that is built on its predictions."""
