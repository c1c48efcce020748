"""Refuses an older folder that lacks what a model needs, where reading it as today's cannot make up for that."""

from codetune.arrays import offsets
from codetune.errors import CodetuneError
from codetune.shards.reader import map_shard
from codetune.train.data.inputs import Folder, Inputs


def require_bos(inputs: Inputs) -> None:
    """Refuse to train Gemma on a folder whose later pieces have no BOS."""
    if not str(inputs.model.config.get("model_type")).startswith("gemma"):
        return
    for folder in inputs.folders:
        if _lacks_bos(folder):
            raise CodetuneError(
                f"In {folder.place}, the later pieces of long documents have no BOS, which ruins Gemma. "
                "Make the shards again with `codetune preprocess --overwrite`."
            )


def _lacks_bos(folder: Folder) -> bool:
    """Tell whether some piece starts without the tokenizer's BOS, judging by the first training shard."""
    manifest = folder.manifest
    bos = folder.tokenizer.bos
    if manifest.kind != "code" or not bos or manifest.settings.get("bos_in_each_piece"):
        return False
    for batch in map_shard(folder.path, manifest, manifest.splits["train"].shards[0]):
        piece_starts = offsets(batch.rows.piece_lengths)[:-1]
        if (batch.rows.tokens[piece_starts] != bos[0]).any():
            return True
    return False
