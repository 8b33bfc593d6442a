"""Runs a manual's Python and shell snippets in order, on a simulated cohort."""

import re
import shlex
import subprocess
import sys

from manual_inputs import write_audit_inputs
from slides.factories import TISSUE_BOX, render_slide, save_encoder, write_slide

SLIDE_COUNT = 260
"""Enough patients for the manual's gate, with its tolerance of 0.1, to pass."""
GATE_EXIT_STATUS = 3
COMMAND_TEMPLATE = """
from bagshift.cli.app import main
import sys
sys.argv = {arguments}
try:
    main()
except SystemExit as system_exit:
    assert system_exit.code == {expected_status}, (system_exit.code, sys.argv)
"""


def find_code_blocks(text, *languages):
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S)
    return [(language, code) for language, code in blocks if language in languages]


def parse_commands(code):
    """Yield each command's arguments and expected exit status.

    That is 0, unless the command ends with a comment such as `# exits with status 3`.
    """
    for line in code.replace("\\\n", " ").splitlines():
        if arguments := shlex.split(line, comments=True):
            match = re.search(r"#.*\bstatus (\d)", line)
            yield arguments, int(match[1]) if match else 0


def run_snippets(text, directory, is_quick=False):
    """Run the `python` and `sh` blocks of `text` in `directory`, and assert that all succeed.

    With `is_quick`, no figure is drawn, and the cohort is too small for any gate to pass.
    """
    write_audit_inputs(directory, 30 if is_quick else SLIDE_COUNT)
    write_slide(directory / "slides/a.tiff", render_slide(TISSUE_BOX))
    save_encoder(directory / "encoder")
    script = ["import gc; gc.set_threshold(100_000)"]  # Collecting less often saves seconds.
    if is_quick:
        script.append("import matplotlib.figure; matplotlib.figure.Figure.draw = lambda *_: None")
    text = text.replace("hf-hub:timm/resnet18.a1_in1k", "encoder")
    for language, code in find_code_blocks(text, "python", "sh"):
        if language == "python":
            script.append(code)
            continue
        for arguments, status in parse_commands(code):
            assert arguments[0] == "bagshift", f"Fence this as bash: {arguments}"
            if is_quick and "--max-drop" in arguments:
                status = GATE_EXIT_STATUS
            script.append(COMMAND_TEMPLATE.format(arguments=arguments, expected_status=status))
    # In a separate process, because one page registers new selectors, metrics and models.
    (directory / "manual.py").write_text("\n".join(script), encoding="utf-8")
    process = subprocess.run(
        [sys.executable, "manual.py"], cwd=directory, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr[-3000:]
