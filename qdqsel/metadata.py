"""Reading the versioned entries that qdqsel keeps in a model's metadata."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol, TypeVar

import msgspec

from qdqsel.errors import QdqselError


class _Versioned(Protocol):
    @property
    def format_version(self) -> int: ...


_Entry = TypeVar("_Entry", bound=_Versioned)


def read_entry(metadata: Mapping[str, str], key: str, default: _Entry) -> _Entry:
    """The entry under this key, or else `default`, which also gives its type and the latest version."""
    try:
        entry = msgspec.json.decode(metadata[key], type=type(default)) if key in metadata else default
    except msgspec.DecodeError:
        raise QdqselError(f"The model's metadata {key!r} is damaged. Write the model again.") from None
    if entry.format_version > default.format_version:
        raise QdqselError("The model was written by a later qdqsel. Upgrade qdqsel.")
    return entry
