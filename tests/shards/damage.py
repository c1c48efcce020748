"""Ways to damage or forge a shard folder."""

import hashlib
import json

SHARD = "train/00000.arrow"


def edit_manifest(folder, edit=lambda manifest: None):
    """As a careful forger would: sizes and checksums are made right again."""
    manifest = json.loads((folder / "manifest.json").read_text())
    for shard in (shard for split in manifest["splits"].values() for shard in split["shards"]):
        content = (folder / shard["path"]).read_bytes()
        shard |= {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    manifest["files"] = {
        path: hashlib.sha256((folder / path).read_bytes()).hexdigest() for path in manifest["files"]
    }
    edit(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def flip(path, place=700, bit=1):
    content = bytearray(path.read_bytes())
    content[place % len(content)] ^= bit
    path.write_bytes(content)
