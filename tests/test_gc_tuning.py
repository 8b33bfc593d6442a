import subprocess
import sys

import pytest


def test_exit_prints_no_leak_warning_after_importing_triton():
    pytest.importorskip("triton")
    code = (
        "import triton\n"
        "from bagshift.core.gc_tuning import raise_gc_threshold\n"
        "with raise_gc_threshold(): pass"
    )
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert result.stderr == ""
