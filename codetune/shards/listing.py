"""Lists the documents that are not trained on, with the reason, for `inspect`."""

from collections.abc import Iterator

import pyarrow.compute as pc

from codetune.shards.folder import ShardFolder, local_files
from codetune.shards.ledger import read_ledger
from codetune.shards.manifest import Manifest
from codetune.shards.verify import check_file

HELD_OUT = "held out"


def untrained_documents(place: ShardFolder, manifest: Manifest) -> Iterator[dict[str, str | None]]:
    """Yield each document that was dropped or held out, in the order of the sources."""
    columns = ["source", "location", "repo", "path", "dropped", "split"]
    for path in manifest.ledger_files:
        folder = local_files(place, manifest, [path])
        check_file(folder, path, manifest.files[path])
        ledger = read_ledger(folder, path, columns)
        untrained = ledger.filter(pc.field("dropped").is_valid() | (pc.field("split") == "validation"))
        for row in untrained.to_pylist():
            reason = row.pop("dropped") or HELD_OUT
            del row["split"]
            yield {"reason": reason, **row}
