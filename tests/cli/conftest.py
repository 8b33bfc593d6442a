import sys

import pytest

from bagshift.cli.app import main


@pytest.fixture
def run_command(monkeypatch, capsys):
    """Return a function that runs `bagshift` in this process, and returns its status and output."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["bagshift", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, "".join(capsys.readouterr())

    return run
