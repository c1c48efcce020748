"""SPy's placeholders, after SimPy (Sun et al., "AI Coders Are Among Us", ISSTA 2024)."""

BLOCK_START = "<block_start>"
BLOCK_END = "<block_end>"
LINE_SEP = "<line_sep>"
CONCAT = "<concat>"
CURSOR = "\U0010fffd"  # A name that marks where a text ends, while the rest of its line is made up.

# Each placeholder with the Python text that it stands for, which is where its embedding starts.
# The order gives the token ids, so a new one goes at the end. A folder's manifest lists those that it has.
PLACEHOLDERS = {
    BLOCK_START: ":\n   ",
    BLOCK_END: "\n\n",
    LINE_SEP: "\n   ",
    CONCAT: "\n       ",
    "<if_stmt>": " if",
    "<elif_stmt>": " elif",
    "<else_stmt>": " else",
    "<while_stmt>": " while",
    "<for_stmt>": " for",
    "<try_stmt>": " try",
    "<except_stmt>": " except",
    "<except_group_stmt>": " except*",
    "<finally_stmt>": " finally",
    "<with_stmt>": " with",
    "<def_stmt>": " def",
    "<class_stmt>": "class",
    "<match_stmt>": " match",
    "<case_stmt>": " case",
    "<assert_stmt>": " assert",
    "<del_stmt>": " del",
    "<import_stmt>": "import",
    "<import_from_stmt>": "from",
    "<import_from_future_stmt>": "from __future__ import",
    "<type_stmt>": "type",
    "<and>": " and",
    "<or>": " or",
    "<not>": " not",
    "<is>": " is",
    "<in>": " in",
    "<if>": " if",
    "<else>": " else",
    "<for>": " for",
    "<lambda>": " lambda",
    "<await>": " await",
    "<yield>": " yield",
    "<return>": " return",
    "<raise>": " raise",
    "<break>": " break",
    "<continue>": " continue",
    "<pass>": " pass",
    "<global>": " global",
    "<nonlocal>": " nonlocal",
    "<from>": " from",
    "<as>": " as",
    "<true>": " True",
    "<false>": " False",
    "<none>": " None",
    "<async_keyword>": " async",
    "<l>": " <",
    "<g>": " >",
    "<le>": " <=",
    "<ge>": " >=",
    "<eq>": " ==",
    "<ne>": " !=",
    "<times>": " *",
    "<power>": " **",
    "<floordiv>": " //",
    "<lshift>": " <<",
    "<rshift>": " >>",
    "<arrow>": " ->",
    "<ellipsis>": " ...",
    "<augadd>": " +=",
    "<augsub>": " -=",
    "<augmul>": " *=",
    "<augdiv>": " /=",
    "<augfloordiv>": " //=",
    "<augmod>": " %=",
    "<augpow>": " **=",
    "<augmatmul>": " @=",
    "<augand>": " &=",
    "<augor>": " |=",
    "<augxor>": " ^=",
    "<auglshift>": " <<=",
    "<augrshift>": " >>=",
}

# Python's spelling of the placeholders that open a statement, and of those that stand inside one.
STATEMENTS = {name: text.strip() for name, text in PLACEHOLDERS.items() if name.endswith("_stmt>")}
WORDS = {name: text.strip() for name, text in list(PLACEHOLDERS.items())[4:] if name not in STATEMENTS}
SIMPLE_STATEMENTS = tuple(
    f"<{name}_stmt>" for name in ("assert", "del", "import", "import_from", "import_from_future", "type")
)

# Keywords that open a block, apart from the soft ones: match and case.
COMPOUND = frozenset(
    {"if", "elif", "else", "while", "for", "try", "except", "finally", "with", "def", "class"}
)
OPENERS = frozenset("([{")
CLOSERS = frozenset(")]}")
DEPTH_CHANGES = dict.fromkeys(OPENERS, 1) | dict.fromkeys(CLOSERS, -1)

# Tokens of a skeleton (see literals.py) that Python and SPy spell alike.
STRING = r'[rbuftRBUFT]{0,2}"'
NAME = r"[A-Za-z_\x80-\U0010ffff][0-9A-Za-z_\x80-\U0010ffff]*"
NUMBER = (
    r"0[xX][0-9a-fA-F_]+|0[oO][0-7_]+|0[bB][01_]+"
    r"|(?:[0-9][0-9_]*(?:\.[0-9_]*)?|\.[0-9][0-9_]*)(?:[eE][-+]?[0-9][0-9_]*)?[jJ]?"
)


def after_bracket(tokens: list[str], start: int) -> int:
    """Return the index after the closer of the bracket that opens at `start`."""
    depth = 0
    for index in range(start, len(tokens)):
        depth += DEPTH_CHANGES.get(tokens[index], 0)
        if depth == 0:
            return index + 1
    return len(tokens)


def depth_change(skeleton: str) -> int:
    """Return how many more brackets a text opens than it closes."""
    return sum(map(skeleton.count, OPENERS)) - sum(map(skeleton.count, CLOSERS))
