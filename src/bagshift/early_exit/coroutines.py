"""Generators that yield requests and receive responses, so that a caller can batch the requests."""

from collections.abc import Callable, Generator
from typing import Any, cast


def run_requests[Request, Response, Result](
    requests: Generator[Request, Response, Result], respond: Callable[[Request], Response]
) -> Result:
    """Send `respond(request)` for each request, and return the generator's result."""
    response: Any = None
    while True:
        try:
            request = requests.send(response)
        except StopIteration as stop:
            return cast(Result, stop.value)
        response = respond(request)
