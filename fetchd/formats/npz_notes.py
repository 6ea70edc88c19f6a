"""The one reserved member of an npz, which records what the format itself cannot.

It is an ordinary uint8 array that holds JSON, and is written only when it has something to say.
"""

from typing import Literal

import msgspec

from fetchd.model.plan import Annotations

RESERVED = "__fetchd__"
NOTES_MEMBER = f"{RESERVED}.npy"


class TrueTensor(msgspec.Struct, frozen=True):
    name: str
    dtype: str
    shape: tuple[int, ...]


class Notes(msgspec.Struct, frozen=True):
    version: Literal[1]
    tensors: dict[str, TrueTensor]  # By member name: those that the member alone misdescribes.
    annotations: Annotations
