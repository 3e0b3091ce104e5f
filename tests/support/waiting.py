"""How tests wait. No test depends on how long anything takes."""

import time
from collections.abc import Callable

# Only so that a fault ends in a failure and not a hang.
PATIENCE = 240


def eventually(holds: Callable[[], bool], what: str = "the condition held", pause: float = 0.02) -> None:
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline, f"it never happened that {what}"
        time.sleep(pause)
