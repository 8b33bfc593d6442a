import sys

from benchmarks.stopping import run

for label, measurement in run(*sys.argv[1:]):
    print(f"{label:<66}  {measurement}", flush=True)
