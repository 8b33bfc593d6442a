"""Feature extraction: from whole-slide images, or cases of ordinary images, to bags."""
