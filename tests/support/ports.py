"""A port for a program that cannot be told to choose its own. As a command, it prints one."""

import contextlib
import random
import socket


def free_port() -> int:
    """Below those that the system hands out, so that no other test takes it while the program starts or restarts."""
    for port in random.SystemRandom().sample(range(10_000, 32_000), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port on 127.0.0.1 can be bound")


if __name__ == "__main__":
    print(free_port())
