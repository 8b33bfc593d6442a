"""`make bench`, or `make bench ONLY="audit scan"`. Run it on an idle machine.

Each module of this package, except `common`, is a benchmark whose `run()` yields its rows.
"""

import os
import pkgutil
import platform
import subprocess
import sys
from importlib import import_module
from importlib.metadata import version

import benchmarks

AVAILABLE = {module.name for module in pkgutil.iter_modules(benchmarks.__path__)}
AVAILABLE -= {"__main__", "common"}
ONLY_BY_NAME = {"coverage", "gates", "gpu", "paper", "precision", "stopping"}
"""These measure results and not time, or need a GPU."""

names = sys.argv[1:] or sorted(AVAILABLE - ONLY_BY_NAME)
if unknown_names := set(names) - AVAILABLE:
    sys.exit(f"No benchmark is called {sorted(unknown_names)}. Choose from {sorted(AVAILABLE)}.")
if len(names) == 1:
    for label, measurement in import_module(f"benchmarks.{names[0]}").run():
        print(f"  {label:<66}  {measurement}", flush=True)
else:
    print(f"{platform.machine()}, {os.cpu_count()} cores, torch {version('torch')}")
    # Each runs in a new process, so that none inherits another's threads or memory.
    for name in names:
        print(name, flush=True)
        subprocess.run([sys.executable, "-m", "benchmarks", name], check=True)
