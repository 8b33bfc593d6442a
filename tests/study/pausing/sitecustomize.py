"""Holds a stage still in the middle of its writing, so that a test can interrupt it just there."""

import os
import sys
import time
from fnmatch import fnmatch
from pathlib import Path


def pause(event, arguments):
    if event in ("os.rename", "shutil.copyfile"):
        target = Path(arguments[1]).absolute()
        if fnmatch(str(target), os.environ["PAUSE_BEFORE"]) and (
            target.suffix != ".safetensors" or any(target.parent.glob("*.safetensors"))
        ):
            Path(os.environ["PAUSED"]).touch()
            while True:
                time.sleep(0.1)


if "DVC_STAGE" in os.environ:
    sys.addaudithook(pause)
