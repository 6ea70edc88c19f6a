"""What `describe` tells of a checkpoint without fetching its weights."""

from typing import Any

import msgspec

from fetchd.model.graph import Graph
from fetchd.model.tensors import TensorInfo


class Description(msgspec.Struct, frozen=True):
    source: str  # Redacted.
    format: str
    tensors: dict[str, TensorInfo]
    metadata: dict[str, Any]
    graph: Graph | None
    stale: bool = False  # The origin gave no answer, and this describes the last good copy.


class Preview(msgspec.Struct, frozen=True):
    """What a pull would do."""

    source: str  # Redacted.
    tensor_count: int
    total_bytes: int
    download_bytes: int
