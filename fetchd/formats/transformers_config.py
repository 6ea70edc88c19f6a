"""transformers' config.json: which weights it names, and what it must say beside an export."""

import json
from typing import Any

from fetchd.errors import FormatError
from fetchd.formats.checks import parse_json

_WEIGHTS_KEY = "transformers_weights"
_DTYPE_KEYS = ("dtype", "torch_dtype")
_MODEL_DTYPES = ("float16", "bfloat16", "float32", "float64")  # torch builds no model in others.


def named_weights(data: bytes) -> str | None:
    return weights_in(_maybe_parsed(data))


def weights_in(config: object) -> str | None:
    name = config.get(_WEIGHTS_KEY) if isinstance(config, dict) else None
    return name if isinstance(name, str) else None


def config_for_export(data: bytes, dtype: str | None) -> bytes:
    """An export has the usual name, and perhaps another dtype. Else the bytes stay as they are."""
    config = _maybe_parsed(data)
    if not isinstance(config, dict):
        return data
    fitting = {key: value for key, value in config.items() if key != _WEIGHTS_KEY}
    if dtype in _MODEL_DTYPES:
        fitting = _with_dtype(fitting, dtype)
    return data if fitting == config else f"{json.dumps(fitting, indent=2)}\n".encode()


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """The parts of a multimodal model have configs of their own, each with a "model_type"."""
    parts = (k for k, value in config.items() if isinstance(value, dict) and "model_type" in value)
    own = {key: dtype for key in _DTYPE_KEYS if key in config}
    return config | own | {key: _with_dtype(config[key], dtype) for key in parts}


def _maybe_parsed(data: bytes) -> Any:
    try:
        return parse_json(data, "config.json")
    except FormatError:
        return None
