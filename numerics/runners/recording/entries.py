"""A recording is a set of entries. Each is a JSON file, with its tensors in a NumPy archive beside it."""

import hashlib
import json
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

SCHEMA = 1
"""Adding a key does not change it. A change to what a digest covers does."""

Files = dict[str, bytes]
"""The files of one entry by their paths in the recording, the JSON last."""


class Part(BaseModel):
    """A part of an entry's JSON."""

    model_config = ConfigDict(frozen=True)


class Data(Part):
    """The archive that holds an entry's tensors."""

    file: str = Field(pattern=r"^[\w.-]+\.npz$")
    size: int
    sha256: str


class Stored(Part):
    """A tensor in an entry's data."""

    array: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Identity(Part):
    """Digests of what a backend was given."""

    graph: str
    loose_graph: str
    weights: str
    inputs: str


class Failure(Part):
    """Why a recorded run gave no outputs."""

    stage: str
    reason: str


class Entry(Part):
    """What every entry has."""

    folder: ClassVar[str]
    case: str
    data: Data | None = None


class RecordedRun(Entry):
    """What one backend made of one program."""

    folder = "runs"
    backend: str
    way: str = ""
    """Which of the backend's alternatives ran, if not the backend itself."""
    ways: tuple[str, ...] = ()
    """The alternatives that were recorded beside it."""
    call: int = 0
    """How many calls the same built thing had before this one."""
    simulated: bool
    fuses: bool
    deployed: bool = False
    """Whether it is a candidate's."""
    dtype: str
    whole: bool
    """Whether the program is the case's own, and not a piece of it or a probe."""
    identity: Identity
    device: str
    driver: str | None
    processor: str
    versions: dict[str, str]
    flags: dict[str, Any]
    follows_flags: bool
    """Whether other flags could have given other outputs."""
    failure: Failure | None = None
    ran_dtype: str | None = None
    details: dict[str, Any] = {}
    outputs: tuple[tuple[Stored | str | None, ...], ...] = ()
    """For each set of inputs. A string names the type of an output that is no tensor. None was not shown."""


class RandomTensor(Part):
    """One random input, as it was drawn on the recording machine."""

    digest: str
    difference: Stored


class RandomTensors(Entry):
    """The random tensors that were drawn while a case was built."""

    folder = "draws"
    draws: dict[str, RandomTensor]


E = TypeVar("E", bound=Entry)


class UnreadableError(Exception):
    """Says what is wrong with an entry's file."""


class NewerError(UnreadableError):
    """An entry that a later release wrote."""


def _checksum(content: dict[str, Any]) -> str:
    """Of the values, so that a change of line endings does no harm."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def encode(entry: Entry, name: str, data: bytes | None) -> Files:
    """The data's name follows from its content, so the JSON alone decides which data is the entry's."""
    files = {}
    if data is not None:
        sha256 = hashlib.sha256(data).hexdigest()
        place = Data(file=f"{name}.{sha256[:8]}.npz", size=len(data), sha256=sha256)
        entry, files = entry.model_copy(update={"data": place}), {f"{entry.folder}/{place.file}": data}
    content = {"kind": "recording", "schema": SCHEMA, **entry.model_dump()}
    text = json.dumps(content | {"checksum": _checksum(content)}, indent=1, allow_nan=False)
    return files | {f"{entry.folder}/{name}.json": f"{text}\n".encode()}


def decode(kind: type[E], text: bytes) -> E:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        raise UnreadableError("is empty, cut short or not JSON") from None
    if not isinstance(content, dict) or content.get("kind") != "recording":
        raise UnreadableError("is not an entry of a recording")
    if isinstance(schema := content.get("schema"), int) and schema > SCHEMA:
        raise NewerError(f"has format version {schema}, and this torch-numerics reads up to {SCHEMA}")
    if content.pop("checksum", None) != _checksum(content):
        raise UnreadableError("does not match its checksum")
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        raise UnreadableError(f"has no valid {error.errors()[0]['loc'][0]}") from None
