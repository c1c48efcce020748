"""The one record that flows from a source through curation to the tokenizer."""

from dataclasses import dataclass, field

from codetune.encode.chat.messages import Conversation
from codetune.encode.gap_records import GapRecord
from codetune.sources.languages import code_languages

# A document is held out if its `validation_draw` is low. With these draws, it always or never is.
ALWAYS = -1.0
NEVER = 2.0


@dataclass(slots=True)
class Document:
    location: str  # Where it was read: the source's file, and for a record the line or row in that.
    text: str = ""
    conversation: Conversation | None = None  # If there is one, `text` is made from it.
    gap: GapRecord | None = None  # Or from this.
    source: str = ""  # The name of the dataset, file or folder that it came from.
    repo: str | None = None
    path: str | None = None  # Where the code lies in `repo`. A record has this from a column, if at all.
    # The path that patterns go by, since `path` counts from an enclosing checkout.
    path_in_source: str | None = None
    other_names: tuple[tuple[str, str | None], ...] = ()  # Other repositories that have it, with its paths.
    licenses: list[str] | None = None
    language: str | None = None
    may_be_generated: bool = False  # It is wanted even if it says that a tool wrote it.
    dropped: str | None = None  # The reason. A source sets it on a record that it could not read.
    changes: list[str] = field(default_factory=list)  # Each step that altered the text.

    # The map phase fills in the rest. scratch.RECORDS says what each is for.
    content_hash: str | None = None
    source_bytes: int = 0
    characters: int = 0
    key: int = 0
    signature: bytes | None = None
    validation_draw: float = 0.0
    sampled: bool = False
    plain_text: str = ""  # Before SPy.
    plain_tokens: int = 0
    whole_tokens: int = 0
    spells_control: bool = False
    opted_out_by: tuple[str, ...] = ()
    forgotten_name: int | None = None
    repo_key: int = 0
    stored_bytes: int = 0
    lengths: tuple[int, ...] = ()

    @property
    def tokens(self) -> int:
        return sum(self.lengths)

    @property
    def is_code(self) -> bool:
        return self.language in code_languages()

    @property
    def also_in(self) -> list[dict[str, str | None]] | None:
        """Return its other names, as the ledger has them."""
        return [{"repo": repo, "path": path} for repo, path in self.other_names] or None

    def change(self, content: str | Conversation | GapRecord, step: str) -> None:
        """Replace the content, and note the step if that altered it."""
        if isinstance(content, Conversation):
            self.conversation = content
            content = content.text()
        elif isinstance(content, GapRecord):
            self.gap = content
            content = content.text()
        if content != self.text:
            self.text = content
            self.changes.append(step)
