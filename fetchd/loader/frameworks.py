"""Chooses a framework and a device. Each framework is imported only when it is asked for."""

import importlib
from typing import TYPE_CHECKING, Any, Protocol

from fetchd.errors import DeviceError, UsageError
from fetchd.loader.checkpoint import Checkpoint
from fetchd.loader.files import WeightsFile
from fetchd.loader.options import Options, tidy_device
from fetchd.model.arrays import Array
from fetchd.model.entry import Entry

if TYPE_CHECKING:
    from fetchd.loader.ranks import Ranks

FRAMEWORKS = ("numpy", "torch", "jax")
OTHER_NAMES = {"np": "numpy", "pt": "torch", "pytorch": "torch", "flax": "jax"}


class Framework(Protocol):
    """A framework, and a device that it is known to have."""

    name: str

    def load(self, file: WeightsFile, ranks: "Ranks | None") -> dict[str, Any]:
        """Every tensor of the file, in the checkpoint's order."""

    def put(self, array: Array) -> Any:
        """An array as a tensor on the device. It may share the array's memory."""


def choose_framework(name: str, device: Any) -> Framework:
    spelling = str(name).strip().lower()
    framework = OTHER_NAMES.get(spelling, spelling)
    if framework not in FRAMEWORKS:
        raise UsageError(f"Unknown framework {name!r}. Choose from {', '.join(FRAMEWORKS)}.")
    try:
        importlib.import_module(framework)
    except ImportError as error:
        message = f"Cannot import {framework} ({error}). Run: pip install {framework}"
        raise DeviceError(message) from None
    module = importlib.import_module(f"fetchd.loader.for_{framework}")
    chosen: Framework = module.on_device(tidy_device(device))
    return chosen


def load_entry(
    framework: Framework, options: Options, entry: Entry, ranks: "Ranks | None" = None
) -> Checkpoint:
    with WeightsFile(entry, options) as file:
        return Checkpoint.of(entry, framework.load(file, ranks))
