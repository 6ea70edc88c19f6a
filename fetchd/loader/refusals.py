"""The refusals that every framework words alike."""

from fetchd.errors import DeviceError, FormatError
from fetchd.model.tensors import StoredTensor


def lacks(framework: str, tensor: StoredTensor) -> FormatError:
    message = (
        f"{tensor.name!r} is {tensor.dtype}, which {framework} cannot hold. "
        f"Leave it out with exclude=[{tensor.name!r}]."
    )
    return FormatError(message, variable=tensor.name)


def out_of_memory(device: str, needed_bytes: int) -> DeviceError:
    return DeviceError(
        f"{device} is out of memory: the tensors need {needed_bytes / 1e6:,.1f} MB, and none were "
        "kept. Free some, or load less with dtype=, slices= or include=."
    )
