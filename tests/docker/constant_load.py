"""Clients that ask without a break and never try again, so that any request which fails is seen."""

import http.client
import json
import ssl
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from project import Project
from waiting import PATIENCE

# Leaves a small machine enough CPU to restart containers.
REST = 0.02


@dataclass
class Question:
    path: str
    body: str
    headers: dict[str, str]
    keeps_alive: bool = True


def connect(project: Project) -> http.client.HTTPSConnection:
    trust = ssl.create_default_context(cafile=project.authority)
    return http.client.HTTPSConnection(project.address, timeout=PATIENCE, context=trust)


def ask(project: Project, connection: http.client.HTTPSConnection, question: Question) -> Any:
    """The part of the reply that is the same every time. For a stream, that is its text."""
    headers = {"Authorization": f"Bearer {project.key}", **question.headers}
    connection.request("POST", question.path, question.body, headers)
    reply = connection.getresponse()
    text = reply.read().decode()
    assert reply.status == 200, f"{question.path} gave {reply.status}: {text}"
    if not question.keeps_alive:
        connection.close()
    if reply.headers.get_content_type() != "text/event-stream":
        return json.loads(text).get("data") or json.loads(text)["outputs"]
    *events, last = (line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: "))
    assert last == "[DONE]" and '"error"' not in text, f"a stream ended with {text[-300:]}"
    return "".join(json.loads(event)["choices"][0]["delta"].get("content") or "" for event in events)


@contextmanager
def constant_load(project: Project, questions: list[Question]) -> Iterator[list[Any]]:
    """A client for each question. It gives their first answers, which all later ones must equal."""

    def repeat(question: Question, first: Any) -> int:
        count = 0
        with closing(connect(project)) as connection:
            while not stop.wait(REST):
                answer, count = ask(project, connection, question), count + 1
                assert answer == first, f"{question.path} gave {answer}, and at first {first}"
        return count

    with closing(connect(project)) as connection:
        firsts, stop = [ask(project, connection, question) for question in questions], threading.Event()
    with ThreadPoolExecutor(len(questions)) as pool:
        counts = pool.map(repeat, questions, firsts)
        try:
            yield firsts
        finally:
            stop.set()
        print(f"{sum(counts)} requests, of which none failed", end=" ", flush=True)
