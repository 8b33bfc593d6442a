"""Measure how patch selection changes what a whole-slide MIL model predicts."""

import lazy_loader

# __init__.pyi lists the public names. Each is imported on first use, because most need torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
