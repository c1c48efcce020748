"""What redaction misses and what it wrongly takes: python -m benchmarks.redaction [CHECKOUT ...]

Random keys and passwords are planted in statements, which each language's formatter then wraps at several widths. It
needs prettier, gofmt, rustfmt and clang-format on the PATH. Every value that is redacted in the corpus or in a checkout
is then printed, for a reader to judge.
"""

import random
import re
import string
import subprocess
import sys
from collections import Counter
from pathlib import Path

from benchmarks import corpus
from codetune.preprocess.curation import secrets
from codetune.redaction.shapes import REDACTED
from codetune.retrieval.checkout import list_code
from codetune.sources.document import Document
from codetune.sources.formats.code_files import read_file
from codetune.sources.settings import SourceSettings

WIDTHS = (50, 80, 120)
PLANTED = 20  # For each statement, kind of secret and width.
KEYS = [
    "API_KEY",
    "STRIPE_SECRET_KEY",
    "client_secret",
    "authToken",
    "WEBHOOK_SIGNING_SECRET",
    "access_token",
]
PASSWORDS = ["DB_PASSWORD", "password", "smtpPassword", "ADMIN_PASSWD"]
WORDS = [
    "sunshine",
    "swordfish",
    "marmalade",
    "Tiger",
    "postgres",
    "letmein",
    "Summer2024",
    "blue-horse",
    "qwerty",
]
CLANG = "clang-format --style={ColumnLimit:WIDTH} --assume-filename=a."
# For each language: its formatter, a file around the statements, and the statements.
LANGUAGES = {
    "python": (
        f"{sys.executable} -m ruff format --line-length WIDTH -",
        "BODY",
        [
            'NAME = ("VALUE")',
            'NAME: str = """VALUE"""',
            'value = os.environ.get("NAME", "VALUE")',
            'NAME = (os.getenv("NAME") or "VALUE")',
            'value = env("NAME", cast=str, default="VALUE")',
            'client = Client(region="eu-west-1", NAME="VALUE", timeout=30)',
            'settings = {"host": "db.internal", "NAME": "VALUE"}',
            'NAME: SecretStr = Field(default="VALUE")',
        ],
    ),
    "typescript": (
        "prettier --parser typescript --print-width WIDTH",
        "BODY",
        [
            'export const NAME: string = "VALUE";',
            'const value = process.env.NAME || "VALUE";',
            'const NAME = options.credentials?.value ?? "VALUE";',
            'const config = {host: "db.internal", NAME: `VALUE`};',
            'const value = configService.get<string>("NAME", "VALUE");',
        ],
    ),
    "go": (
        "gofmt",
        "package main\nfunc main() {\nBODY\n}",
        [
            'NAME := "VALUE"',
            'var NAME = []byte("VALUE")',
            'v := getEnv("NAME", "VALUE")',
            'c := Config{NAME: "VALUE"}',
        ],
    ),
    "rust": (
        "rustfmt --config max_width=WIDTH",
        "fn main() {\nBODY\n}",
        [
            'const NAME: &str = "VALUE";',
            'let v = env::var("NAME").unwrap_or_else(|_| "VALUE".to_string());',
            'let NAME = String::from("VALUE");',
        ],
    ),
    "java": (
        f"{CLANG}java",
        "class A { void run() {\nBODY\n} }",
        [
            'final String NAME = "VALUE";',
            'String v = System.getenv().getOrDefault("NAME", "VALUE");',
            'String v = Optional.ofNullable(System.getenv("NAME")).orElse("VALUE");',
            'properties.put("NAME", "VALUE");',
        ],
    ),
    "c-sharp": (
        f"{CLANG}cs",
        "class A {\nBODY\n}",
        ['public string NAME { get; set; } = "VALUE";', 'string v = configuration["NAME"] ?? "VALUE";'],
    ),
    "c": (f"{CLANG}c", "BODY", ['#define NAME "VALUE"', 'static const char NAME[] = "VALUE";']),
    "yaml": (
        "prettier --parser yaml --print-width WIDTH",
        "BODY",
        ["- NAME: VALUE", '- {name: NAME, value: "VALUE"}'],
    ),
    "xml": (
        "prettier --parser html --print-width WIDTH --html-whitespace-sensitivity ignore",
        "BODY",
        ["<NAME>VALUE</NAME>", '<add key="NAME" value="VALUE" />'],
    ),
}


def made_up(kind, chance):
    """Return a name and a secret."""
    if kind == "word":
        return chance.choice(PASSWORDS), chance.choice(WORDS)
    if kind == "password":
        return chance.choice(PASSWORDS), chance.choice(string.ascii_letters) + "".join(
            chance.choices(string.ascii_letters + string.digits + "!@#", k=12)
        )
    alphabet = chance.choice(
        [string.hexdigits[:16], string.ascii_letters + string.digits + "+/", string.ascii_letters]
    )
    return chance.choice(KEYS), "".join(chance.choices(alphabet, k=chance.choice([20, 32, 64])))


def redacted(text, language):
    return secrets.handle([Document("", text, language=language)], "redact")[0].text


def planted():
    chance = random.Random(0)
    missed = Counter()
    totals = Counter()
    for language, (formatter, file, statements) in LANGUAGES.items():
        for statement in statements:
            for kind in ("key", "password", "word"):
                for width in WIDTHS:
                    pairs = [made_up(kind, chance) for _ in range(PLANTED)]
                    lines = [statement.replace("NAME", name).replace("VALUE", value) for name, value in pairs]
                    command = formatter.replace("WIDTH", str(width)).replace("Limit:", "Limit:\t").split(" ")
                    text = subprocess.check_output(
                        command, input=file.replace("BODY", "\n".join(lines)), text=True
                    )
                    left = redacted(text, language)
                    totals[kind] += PLANTED
                    missed[kind, statement] += sum(
                        left.count(value) for value in {value for _, value in pairs}
                    )
    for (kind, statement), count in missed.most_common():
        if count:
            print(f"  {count} missed of {PLANTED * len(WIDTHS)}: a {kind} in {statement}")
    for kind, total in totals.items():
        count = sum(count for (other, _), count in missed.items() if other == kind)
        print(f"Of {total:,} planted as a {kind}, {count} are missed ({count / total:.1%}).")


def found_in(checkouts):
    files = [(record["path"], record["content"], "python") for record in corpus.files()]
    for checkout in checkouts:
        documents = [read_file(file, SourceSettings()) for file in list_code(Path(checkout), ())]
        files += [(document.path, document.text, None) for document in documents if not document.dropped]
    changed = 0
    for path, text, language in files:
        lines = set(text.splitlines())
        after = redacted(text, language).splitlines()
        new = [line for line in after if line not in lines and re.search(f"{REDACTED}(?!@example)", line)]
        if new:
            changed += 1
            print(f"  {path}: {new[0].strip():.100}")
    print(f"A secret is redacted in {changed} of {len(files):,} files.")


if __name__ == "__main__":
    planted()
    found_in(sys.argv[1:])
