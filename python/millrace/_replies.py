"""What a server answers."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray


class Error(Exception):
    """A call failed.

    `code` is the server's, such as `not_found`, or None if the failure is not the server's refusal. `retry_after` is
    the seconds that it asks a client to wait.
    """

    def __init__(self, message: str, code: str | None = None, retry_after: int | None = None) -> None:
        super().__init__(message)
        self.message, self.code, self.retry_after = message, code, retry_after


class Outputs(dict[str, NDArray[Any]]):
    """Arrays by name, and the `version` that computed them."""

    version: int


@dataclass(frozen=True)
class TensorInfo:
    """A size that varies is its name, or -1. `shape` is None if the number of axes varies."""

    name: str
    datatype: str
    shape: list[int | str] | None
    optional: bool


@dataclass(frozen=True)
class Version:
    """One version of a model, which never changes."""

    name: str
    version: int
    digest: str
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    task: str | None
    settings: dict[str, Any]
    files: list[str]


@dataclass(frozen=True)
class Model:
    """`weights` share out the requests that name no version. If there are none, those go to the newest."""

    name: str
    versions: list[int]
    weights: dict[int, int]


def read_version(json: Any) -> Version:
    inputs, outputs = (
        [TensorInfo(it["name"], it["datatype"], it["shape"], it.get("optional", False)) for it in json[side]]
        for side in ("inputs", "outputs")
    )
    files = [file["name"] for file in json["files"]]
    return Version(
        json["name"], json["version"], json["digest"], inputs, outputs, json["task"], json["settings"], files
    )


def read_model(json: Any) -> Model:
    return Model(json["name"], json["versions"], {int(number): weight for number, weight in json["weights"].items()})
