"""Feature files, with one reader for each layout."""
