"""Early exit: the saving, the disagreement rate, the monitoring and the cost of stopping rules.

`python -m benchmarks.stopping breast grades` runs only those parts. `DATA_PARTS` read the directory
in BAGSHIFT_TEST_DATA.
"""

import os
from pathlib import Path

from benchmarks.stopping import cost, monitoring, priority, risk
from benchmarks.stopping.replay import Results

DATA_PARTS = {
    "breast": risk.measure_breast_slides,
    "lesions": risk.measure_lesions,
    "priority": priority.measure_priority,
    "hospitals": monitoring.measure_hospitals,
    "lazy_batches": cost.measure_lazy_bag_batches,
}
GENERATED_PARTS = {
    "grades": risk.measure_simulated_grades,
    "alarms": monitoring.measure_simulated_alarms,
    "calibration": cost.measure_calibration_cost,
    "memory": cost.measure_calibration_memory,
    "model_check": cost.measure_model_check,
    "file_batches": cost.measure_slide_file_batches,
    "raw_slide": cost.measure_slide_file_cost,
}


def run(*names: str) -> Results:
    data_directory = os.environ.get("BAGSHIFT_TEST_DATA")
    for name in names or DATA_PARTS | GENERATED_PARTS:
        if name in GENERATED_PARTS:
            yield from GENERATED_PARTS[name]()
        elif data_directory:
            yield from DATA_PARTS[name](Path(data_directory))
        else:
            yield name, "not run, since BAGSHIFT_TEST_DATA is not set"
