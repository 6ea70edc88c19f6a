"""`load_pretrained`: transformers builds the model, from a folder's config and fetchd's tensors.

It is given nothing but local paths, and told to stay off the network.
"""

import contextlib
import errno
import importlib
import itertools
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from fetchd.errors import FormatError, MismatchError, NotFoundError, StorageError, UsageError
from fetchd.loader.checkpoint import load_entry
from fetchd.loader.options import Options, tidy_device
from fetchd.loader.reader import WeightsFile
from fetchd.loader.torch.load import Torch, find_device
from fetchd.loader.torch.pipeline import CPU
from fetchd.model.entry import Entry
from fetchd.model.hub_keywords import HUB_KEYWORDS
from fetchd.model.local import Weights
from fetchd.model.tensors import any_dtype_name, float_dtype_named, is_float
from fetchd.wording import counted, examples

# What to do in place of from_pretrained's own keywords for downloads.
_REPLACED = HUB_KEYWORDS | {
    "weights_only": "It is always on, since a pickle can run code.",
    "state_dict": "The source gives the tensors.",
}
# With these, transformers reads more of the folder than its config.
_READING_KEYWORDS = ("variant", "gguf_file", "trust_remote_code", "use_safetensors", "device_map")
# Converters rename and transpose. Given such tensors, transformers would keep its random ones.
_CONVERTED_FORMATS = {"gguf", "onnx", "hdf5", "keras", "flax", "tensorflow", "tflite"}

_building = threading.Lock()  # from_pretrained changes torch's defaults for the whole process.


class Pretrained:
    """One call's class and keywords, checked before anything is downloaded."""

    def __init__(self, cls: Any, device: Any, dtype: Any, keywords: Mapping[str, Any]) -> None:
        if not callable(getattr(cls, "from_pretrained", None)):
            name = cls.__name__ if isinstance(cls, type) else f"this {type(cls).__name__}"
            raise UsageError(
                "load_pretrained(cls, url) takes a class that has from_pretrained, such as "
                f"AutoModelForCausalLM, and {name} has none. For a class that takes a folder, "
                "use get(url)."
            )
        for name in sorted(keywords.keys() & _REPLACED.keys()):
            raise UsageError(f"load_pretrained takes no {name}=. {_REPLACED[name]}")
        if device is not None and keywords.get("device_map") is not None:
            raise UsageError("device and device_map exclude each other.")
        self.notices: list[str] = []
        self._cls = cls
        self._device = None if device is None else find_device(tidy_device(device))
        self._keywords = {"local_files_only": True, **keywords}
        if dtype is not None:
            self._keywords["dtype"] = dtype if dtype == "auto" else _torch_dtype(dtype)
        self._is_auto = hasattr(cls, "_model_mapping")
        self.is_model = self._is_auto or hasattr(cls, "base_model_prefix")
        self.takes_tensors = self.is_model and not any(map(keywords.get, _READING_KEYWORDS))

    def warm_up(self) -> None:
        """An Auto class leaves seconds of imports to its first use. They fit beside a download."""
        if self._is_auto:
            for name in ("modeling_utils", "modeling_layers", "generation.utils"):
                importlib.import_module(f"transformers.{name}")

    def maybe_from_tensors(self, weights: Weights) -> Any:
        """None if transformers needs the weights as files."""
        if _CONVERTED_FORMATS.intersection(weights.source_format.split("+")):
            raise FormatError(
                f"{weights.source} has {weights.source_format} weights, whose names are not "
                "transformers'. Use a safetensors version of the model, or for GGUF name the "
                "folder and pass gguf_file=.",
                url=weights.source,
            )
        if not weights.stored:  # transformers would only warn, and give a random model.
            raise FormatError(f"{weights.source} holds no tensors.", url=weights.source)
        if "config.json" not in weights.files:
            if self._keywords.get("config") is not None or "adapter_config.json" in weights.files:
                return None
            raise NotFoundError(
                f"{weights.source} has no config.json to build a model from. Name the model's "
                "folder or repository, or build the model yourself and use load_into.",
                url=weights.source,
            )
        folder = weights.files["config.json"].parent
        with _building, _own_errors(folder):
            config, keywords = self._config(folder)
            cls = self._class_for(config)
            if cls is None or _needs_files(config, keywords, folder):
                return None
            if self._is_auto and cls.config_class is config.sub_configs.get("text_config"):
                config = config.get_text_config()  # The language model of a multimodal one.
            tensors = load_entry(Torch(CPU), Options(), weights)
            given = keywords | {"config": config, "state_dict": tensors}
            result = self._checked(cls, None, given, weights.source)
            model = _model_in(result)
            model.name_or_path = model.config.name_or_path = str(folder)
            if model.can_generate() and keywords.get("generation_config") is None:
                model.generation_config = self._generation_config(folder, keywords)
        if isinstance(weights, Entry):  # A local file's tensors were checked as they were read.
            self._check_copied(weights, any_dtype_name(model.dtype))
        return self._moved(result)

    def _checked(self, cls: Any, folder: str | None, keywords: dict[str, Any], source: str) -> Any:
        """What `from_pretrained` gives, unless that is a random model."""
        model, report = cls.from_pretrained(folder, **keywords | {"output_loading_info": True})
        _refuse_random(model, report, source)
        self.notices = _notices_of(model, report, source)
        return (model, report) if keywords.get("output_loading_info") else model

    def _check_copied(self, entry: Entry, dtype: str) -> None:
        """What is cast or moved leaves the map, so like every copy it is held to its CRC."""
        moves = self._device not in (None, CPU)
        with WeightsFile(entry, Options()) as file:
            file.check(
                [t for t in file.stored if moves or (is_float(t.dtype) and t.dtype != dtype)]
            )

    def from_folder(self, folder: Path, source: str, *, may_change: bool) -> Any:
        """torch reads a `.bin` with its loader for weights only, which runs no code from it."""
        keywords = dict(self._keywords)
        if self.is_model:
            keywords = {"trust_remote_code": False, "weights_only": True} | keywords
        with _building, _own_errors(folder):
            # A repository's own from_pretrained often fails if it is asked for a report.
            if self.is_model and not keywords["trust_remote_code"]:
                result = self._checked(self._cls, str(folder), keywords, source)
            else:
                result = self._cls.from_pretrained(str(folder), **keywords)
        if may_change and self.is_model:  # transformers leaves its tensors in a map of the file.
            model = _model_in(result)
            for tensor in itertools.chain(model.parameters(), model.buffers()):
                if tensor.is_cpu:
                    tensor.data = tensor.data.clone()
        return self._moved(result)

    def _class_for(self, config: Any) -> Any:
        """An Auto class cannot be given tensors, so this asks which class it would hand over to."""
        if not self._is_auto:
            return self._cls
        factory = importlib.import_module("transformers.models.auto.auto_factory")
        known = self._cls._model_mapping
        return factory._get_model_class(config, known) if type(config) in known else None

    def _config(self, folder: Path) -> tuple[Any, dict[str, Any]]:
        """Keywords that name its fields change it. The rest are for from_pretrained."""
        keywords = dict(self._keywords)
        given = keywords.pop("config", None)
        if self._is_auto:
            keywords["trust_remote_code"] = False  # Or it would ask on the terminal.
        if hasattr(given, "to_dict"):
            return given, keywords
        own = ("dtype", "torch_dtype", "quantization_config", "generation_config")
        kept = {name: keywords.pop(name) for name in own if name in keywords}
        transformers = importlib.import_module("transformers")
        reader = transformers.AutoConfig if self._is_auto else self._cls.config_class
        config, unused = reader.from_pretrained(
            given or str(folder), return_unused_kwargs=True, **keywords
        )
        unused.pop("name_or_path", None)
        return config, unused | kept | {"local_files_only": True}

    def _generation_config(self, folder: Path, unused: Mapping[str, Any]) -> Any:
        """Older models keep these settings in config.json."""
        reader = importlib.import_module("transformers").GenerationConfig
        given = unused if self._is_auto else self._keywords
        keywords = {name: value for name, value in given.items() if name != "config"}
        try:
            return reader.from_pretrained(str(folder), **keywords)
        except OSError:
            return reader.from_pretrained(
                str(folder), "config.json", _from_model_config=True, **keywords
            )

    def _moved(self, result: Any) -> Any:
        if self._device is not None:
            _model_in(result).to(self._device)
        return result


@contextlib.contextmanager
def _own_errors(folder: Path) -> Iterator[None]:
    """transformers reports an absent or malformed file as an OSError without a number."""
    try:
        yield
    except OSError as error:
        message = f"transformers cannot load {folder}: {error}"
        if error.errno not in (None, errno.ENOENT):
            raise StorageError(message) from error
        kind = FormatError if isinstance(error.__context__, ValueError) else NotFoundError
        raise kind(message) from error


def _refuse_random(model: Any, report: Mapping[str, Any], source: str) -> None:
    """transformers only warns, also where it found none of the model's parameters."""
    names = [name for name, _ in model.named_parameters()]
    if names and set(report["missing_keys"]).issuperset(names):
        raise MismatchError(
            f"{source} has no parameter of {type(model).__name__}, such as {names[0]!r}."
            f"{_unused(report)} Build the model yourself, and use load_into with prefix=.",
            url=source,
        )


def _notices_of(model: Any, report: Mapping[str, Any], source: str) -> list[str]:
    """transformers lists them too, unless it was silenced, but it cannot name the source."""
    missing = sorted(report["missing_keys"])
    notice = (
        f"{source} lacks {counted(len(missing), 'tensor')} of {type(model).__name__}: "
        f"{examples(missing)}. That part of the model is untrained.{_unused(report)}"
    )
    return [notice] if missing else []


def _unused(report: Mapping[str, Any]) -> str:
    """They may be the missing ones, under other names."""
    names = sorted(report["unexpected_keys"])
    return f" The model has no place for {examples(names)}." if names else ""


def _torch_dtype(dtype: Any) -> torch.dtype:
    found: torch.dtype = getattr(torch, float_dtype_named(any_dtype_name(dtype)))
    return found


def _model_in(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result  # With output_loading_info.


def _needs_files(config: Any, keywords: Mapping[str, Any], folder: Path) -> bool:
    """Quantizers, adapters and heads in files of their own are found by transformers alone."""
    is_quantized = keywords.get("quantization_config") or getattr(
        config, "quantization_config", None
    )
    has_more = getattr(type(config), "extra_files", ()) or (folder / "adapter_config.json").exists()
    return bool(is_quantized or has_more)
