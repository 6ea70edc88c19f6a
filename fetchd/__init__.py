"""From the URL of a model checkpoint to tensors.

checkpoint = await fetchd.load_checkpoint(url)
checkpoint = fetchd.load_checkpoint_sync(url, framework="torch")
"""

import importlib
from typing import TYPE_CHECKING

from fetchd import forks  # noqa: F401 (It has to see every fork.)
from fetchd.errors import (
    AuthError,
    DeviceError,
    FetchdError,
    FormatError,
    IntegrityError,
    MismatchError,
    NetworkError,
    NotCachedError,
    NotFoundError,
    StorageError,
    UsageError,
)
from fetchd.release import VERSION

__version__ = VERSION

__all__ = [
    "AuthError",
    "Checkpoint",
    "Client",
    "Dataset",
    "Description",
    "DeviceError",
    "Difference",
    "Entry",
    "FetchdError",
    "FormatError",
    "IntegrityError",
    "LoadReport",
    "MismatchError",
    "NetworkError",
    "NotCachedError",
    "NotFoundError",
    "Published",
    "StorageError",
    "UpdateReport",
    "UsageError",
    "describe",
    "describe_sync",
    "diff",
    "diff_sync",
    "export",
    "export_sync",
    "get",
    "get_sync",
    "load_checkpoint",
    "load_checkpoint_sync",
    "load_dataset",
    "load_dataset_sync",
    "load_into",
    "load_into_sync",
    "load_pretrained",
    "load_pretrained_sync",
    "publish",
    "publish_sync",
    "pull",
    "pull_sync",
    "push",
    "push_sync",
    "save_checkpoint",
    "save_checkpoint_sync",
    "watch",
    "watch_sync",
]

# The rest is imported on first use, so that the command starts quickly.
_HOMES = {
    "Client": "api.client",
    "Checkpoint": "loader.checkpoint",
    "Dataset": "loader.dataset",
    "LoadReport": "loader.into",
    "UpdateReport": "loader.updates",
    "Description": "model.description",
    "Difference": "model.difference",
    "Entry": "model.entry",
    "Published": "publishing.push",
}

if TYPE_CHECKING:
    from fetchd.api.client import Client
    from fetchd.api.functions import (
        describe,
        describe_sync,
        diff,
        diff_sync,
        export,
        export_sync,
        get,
        get_sync,
        load_checkpoint,
        load_checkpoint_sync,
        load_dataset,
        load_dataset_sync,
        load_into,
        load_into_sync,
        load_pretrained,
        load_pretrained_sync,
        publish,
        publish_sync,
        pull,
        pull_sync,
        push,
        push_sync,
        save_checkpoint,
        save_checkpoint_sync,
        watch,
        watch_sync,
    )
    from fetchd.loader.checkpoint import Checkpoint
    from fetchd.loader.dataset import Dataset
    from fetchd.loader.into import LoadReport
    from fetchd.loader.updates import UpdateReport
    from fetchd.model.description import Description
    from fetchd.model.difference import Difference
    from fetchd.model.entry import Entry
    from fetchd.publishing.push import Published
else:

    def __getattr__(name: str) -> object:
        if name == "events":
            return importlib.import_module("fetchd.events")
        if name not in __all__:
            raise AttributeError(f"module 'fetchd' has no attribute {name!r}")
        return getattr(importlib.import_module(f"fetchd.{_HOMES.get(name, 'api.functions')}"), name)

    def __dir__() -> list[str]:
        return __all__
