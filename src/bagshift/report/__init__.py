"""Reports: one section per analysis, rendered as HTML, as files and as terminal text."""
