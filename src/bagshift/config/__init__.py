"""The validated configuration of audits, training and studies."""
