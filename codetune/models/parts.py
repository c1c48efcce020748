"""Tells the files of an exported model from those that its user put beside them."""

import re

from codetune.models.files import PROCESSOR_FILES
from codetune.models.tokenizer import FILES
from codetune.models.trained_on import DOCUMENTS
from codetune.models.traits import TRAITS

_NAMED = (
    *FILES,
    *PROCESSOR_FILES,
    TRAITS,
    DOCUMENTS,
    "config.json",
    "model.safetensors.index.json",
    "generation_config.json",
    "adapter_config.json",
    "README.md",
    "Modelfile",
    "model.gguf",
)
_PART = re.compile(
    rf"(?:adapter/)?(?:{'|'.join(map(re.escape, _NAMED))}|(?:adapter_)?model[\w-]*\.safetensors|\w+\.py)"
)


def is_part_of_a_model(path: str) -> bool:
    """Tell whether a path in a model's folder may belong to it. A script or a GGUF may also be the user's."""
    return _PART.fullmatch(path) is not None
