"""What the fork server of the stage `train` imports, once for all local workers."""

import atexit
import gc
import os
from importlib import import_module

MODULES = (
    *("bagshift.training.fit", "bagshift.study.trials", "bagshift.tracking.epoch_logger"),
    *("bagshift.inference.slide_processor", "bagshift.inference.streaming"),
    "mlflow.store.tracking.sqlalchemy_store",
)

gc.disable()
try:
    for module in MODULES:
        import_module(module)
finally:  # The server ignores an `ImportError`.
    gc.freeze()  # A worker's collection would write to, and so copy, every inherited page.
    gc.enable()
atexit.register(os._exit, 0)  # The server has nothing to save, and finalizing torch takes 1 s.
