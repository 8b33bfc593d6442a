"""Validation of device names. It imports no torch, so a typo is reported immediately."""

import re

from bagshift.core.errors import InputError
from bagshift.core.parameters import Parameter

DEVICE_PATTERN = re.compile(r"auto|(cpu|cuda|mps)(:(0|[1-9][0-9]{0,8}))?")


def parse_device_name(device: object) -> str:
    """Return the lowercase name of `device`, which is a string, a `torch.device` or None.

    Raises:
        InputError: if it names no supported device.
    """
    name = "auto" if device is None else str(device).strip().lower()
    if not DEVICE_PATTERN.fullmatch(name):
        raise InputError(
            f"Unknown device {device!r}. Give {Parameter('device')} auto, cpu, cuda or cuda:N."
        )
    return name
