"""Python, each with its SPy."""

EXAMPLES = {
    "": "",
    "f(a, -b)\nf(a - b)\nt = (1,)": "f(a -b)<line_sep>f(a-b)<line_sep>t=(1 )<line_sep>",
    "def f(): pass": "<def_stmt>f <block_start><pass><block_end>",
    "@a\n@b\nasync def f(x, *y, **z) -> T:\n\treturn x * y ** 2": (
        "@a<line_sep>@b<async_keyword><def_stmt>f x *y **z<arrow>T<block_start><return>x<times>y<power>2<block_end>"
    ),
    "for k, v in d, e:\n  [u for u, in v if u in k]\nelse: ...": (
        "<for_stmt>k,v d e<block_start>[u<for>u, v<if>u<in>k]<block_end><else_stmt><block_start><ellipsis><block_end>"
    ),
    "from __future__ import annotations\nfrom ..m import (a, b,)": (
        "<import_from_future_stmt> annotations<import_from_stmt>..m a b<line_sep>"
    ),
    "from m import (a,  # why\n b)": "<import_from_stmt>m (a # why\nb)<line_sep>",
    "x = 1  # trailing\ny = 2\n# own line\n": "x=1# trailing\ny=2<line_sep># own line\n",
    "if a:  # header\n    b\n    # inside\n# outside\n": (
        "<if_stmt>a# header\n<block_start>b<line_sep># inside\n<block_end># outside\n"
    ),
    "s = ('a < b'\n  f'{c, d}')": "s=('a < b'<concat>f'{c, d}')<line_sep>",
    'f"{d["a b"]}"': 'f"{d["a b"]}"<line_sep>',
    "match = type(case)\ntype X = int": "match=type(case)<type_stmt>X=int<line_sep>",
    "match *a, b:\n case [*_]: pass": (
        "<match_stmt>*a b<block_start><case_stmt>[*_]<block_start><pass><block_end><block_end>"
    ),
    "try: a\nexcept* E: b": "<try_stmt><block_start>a<block_end><except_group_stmt>E<block_start>b<block_end>",
    "a\n\\\n\nb": "a<line_sep>b<line_sep>",
    "raise; match = 1": "<raise><line_sep>match=1<line_sep>",
    "1 .real": "(1).real<line_sep>",
}
