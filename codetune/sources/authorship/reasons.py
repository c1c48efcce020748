"""Why a file is not the team's own code, as the ledger names it."""

VENDORED = "vendored"  # Other people wrote it.
GENERATED = "generated"  # A tool wrote it.
BUILT = "built"  # It was compiled or bundled from other files.
ASSET = "asset"  # An editor or an engine saved it.
DATA = "data_file"

ALL = frozenset([VENDORED, GENERATED, BUILT, ASSET, DATA])
OF_FILE_TYPES = frozenset([ASSET, DATA])
