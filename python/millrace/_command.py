"""Runs the wheel's binary, which knows a model's files, downloads them, and follows an upload to its end."""

import errno
import fcntl
import functools
import importlib.metadata
import json
import pty
import re
import shutil
import struct
import subprocess
import sys
import tempfile
import termios
import tty
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ._replies import Error

ESCAPE = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
PREFIX = "millrace: "
WARNING = PREFIX + "warning: "


@functools.cache
def binary() -> Path:
    """The one that was installed with this package, whether or not its folder is on PATH."""
    recorded = [Path(file.locate()) for file in importlib.metadata.files("millrace") or () if file.name == "millrace"]
    # `pip install --target` moves it after recording its place.
    for path in [*recorded, Path(__file__).parents[1] / "bin/millrace"]:
        if path.is_file():
            return path
    raise Error("the millrace binary that came with this package is gone; install the wheel again")


def run(arguments: Sequence[str], environment: Mapping[str, str], progress: bool = False) -> Any:
    """Gives the last object that a command prints with --json."""
    columns = shutil.get_terminal_size().columns
    # The binary draws its bar only on a terminal, and a notebook has none, so it gets one of its own.
    ours, theirs = pty.openpty()
    with open(ours, encoding="utf-8", errors="replace", newline="") as terminal, tempfile.TemporaryFile() as output:
        with open(theirs, "wb") as stderr:
            tty.setraw(theirs)
            fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
            environment = {**environment, "MILLRACE_JSON": "1", "TERM": "xterm"}
            process = subprocess.Popen(
                [binary(), *arguments], stdin=subprocess.DEVNULL, stdout=output, stderr=stderr, env=environment
            )
        try:
            messages = relay(terminal, columns if progress else 0)
            status = process.wait()
        finally:
            process.kill()
            process.wait()
        output.seek(0)
        printed = [json.loads(line) for line in output]

    for message in messages:
        if message.startswith(WARNING):
            warnings.warn(message.removeprefix(WARNING), stacklevel=3)
    last = printed[-1] if printed else {}
    if status != 0 or not last:
        # After the first line of a usage error comes advice for the command line.
        causes = [it.removeprefix(PREFIX).removeprefix("error: ") for it in messages if not it.startswith(WARNING)]
        raise Error(causes[0] if causes else f"millrace gave no result, with status {status}", last.get("code"))
    return last


def relay(terminal: Iterable[str], columns: int) -> list[str]:
    """Copies the bar to `sys.stderr`, unless `columns` is 0, and gives the lines that are not the bar's."""

    def draw(frame: str) -> None:
        if columns:
            print(frame.ljust(columns), end="\r", file=sys.stderr, flush=True)

    messages = []
    try:
        for line in terminal:
            text = ESCAPE.sub("", line).strip()
            if text and line.endswith("\r"):
                draw(text)
            elif text:
                # A message may follow a bar on its line.
                messages.append(text[max(text.find(PREFIX), 0) :])
    except OSError as error:
        # This is how a terminal says that its other end has closed.
        if error.errno != errno.EIO:
            raise
    draw("")
    return messages
