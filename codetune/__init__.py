"""Preprocess code into packed shards, then fine-tune on them."""

from codetune.errors import CodetuneError, UsageError
from codetune.progress import Progress

__version__ = "0.3.0"
__all__ = ["CodetuneError", "Progress", "UsageError", "__version__"]
