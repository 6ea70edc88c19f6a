"""From the URL of a model checkpoint to tensors."""

__version__ = "0.1.0"
