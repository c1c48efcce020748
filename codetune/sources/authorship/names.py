"""What a file's path alone says of it."""

import posixpath
import re
from collections.abc import Iterator

from codetune.sources.authorship.reasons import ASSET, BUILT, DATA, GENERATED, VENDORED
from codetune.sources.languages import DATA_AND_TRANSLATIONS, code_languages, language_of_path

_ASSET_TYPES = {
    "Unity": "meta prefab unity asset mat anim controller overridecontroller mask physicmaterial physicsmaterial2d "
    "guiskin fontsettings flare cubemap rendertexture mixer playable preset lighting spriteatlas spriteatlasv2 "
    "terrainlayer shadergraph shadersubgraph shadervariants vfx inputactions asmdef asmref",
    "other engines": "tscn tres escn import uid godot gdns gdnlib uproject uplugin yyp tmx tmj ldtk atlas fnt",
    "models and pictures": "svg obj mtl dae gltf fbx ply stl xpm xbm ppm pgm eps ps ai pdf rtf drawio excalidraw "
    "bdf sfd afm gpl",
    "projects of an IDE": "sln suo user filters vcproj vcxproj pbxproj xcscheme xcworkspacedata storyboard xib iml "
    "dotsettings userprefs jmx",
}
_ASSETS = frozenset(extension for line in _ASSET_TYPES.values() for extension in line.split())

_COPIED_TEXT = re.compile(
    r"(?i:(?:un)?licen[cs]e|copying|code[-_]of[-_]conduct|ofl)(?:\.[\w.-]*)?|(?:LICEN[CS]E|COPYING|OFL)[-_][\w.-]*"
)
_COPIED_STYLES = re.compile(
    r"(?:^|/)(?:bootstrap|font-?awesome|bourbon|bulma|open-iconic)/.+\.(?:css|s[ac]ss|less)$"
)
_COPIED_SCRIPT = (
    r"(?:gradlew|mvnw)(?:\.bat|\.cmd)?|config\.(?:guess|sub)|install-sh|ltmain\.sh|depcomp|(?:aclocal|libtool)\.m4"
    r"|dotnet-install\.\w+|cpplint\.py|versioneer\.py|ez_setup\.py|get-pip\.py"
)
_COPIED_LIBRARY = (
    r"stb_\w+\.h|(?:catch|catch_amalgamated|doctest|sqlite3|miniz|lodepng|cJSON|glad|tinyxml2|httplib)\.[ch](?:pp)?"
    r"|imstb_\w+\.h|json\.hpp|getopt\.[ch]"
    r"|(?:jquery|jquery-ui|bootstrap|angular|modernizr|d3|three|vue)[.-]v?\d+(?:\.\d+)*[\w.-]*\.(?:js|css)"
    r"|(?:normalize|font-?awesome)\.(?:css|scss|less)"
)
# Each pattern is for the whole of a file's name.
_BY_NAME = {
    VENDORED: re.compile(f"{_COPIED_SCRIPT}|{_COPIED_LIBRARY}"),
    GENERATED: re.compile(
        r".+\.(?:pb\.(?:go|cc|h)|pb\.gw\.go|g\.(?:cs|dart)|freezed\.dart|generated\.\w+|(?i:designer)\.(?:cs|vb))"
        r"|.+_pb2(?:_grpc)?\.pyi?|zz_generated.*"
        r"|\d{14}_\w+\.cs|.+ModelSnapshot\.cs"  # Entity Framework's migrations.
    ),
    BUILT: re.compile(r".+[.-]min\.(?:m?js|css)|.+\.(?:bundle|umd)\.js|.+\.(?:js|css)\.map"),
}
_WEB_FILE = re.compile(r".+\.(?:[cm]?js|css|html|d\.ts)")
_BUILT_FOLDERS = frozenset(["dist", "htmlcov", "lcov-report", "_site", "_build"])
_SAMPLE_FOLDERS = frozenset(["testdata", "test-data", "test_data", "fixtures", "__fixtures__", "cassettes"])
# The codes of languages, without English and without those that are also a programming language's, such as `pl`.
_LOCALES = (
    "af|am|ar|az|be|bg|bn|bs|ca|cy|da|de|eo|es|et|eu|fa|fi|fr|ga|gl|gu|he|hi|hr|hu|hy|is|it|ja|ka|kk|km|kn|ko|ku|lt|lv"
    "|mk|mn|mr|ms|my|nb|ne|nl|nn|no|pa|pt|ro|ru|si|sk|sl|sq|sr|sw|ta|te|th|tr|uk|ur|uz|vi|zh"
)
_TRANSLATION = re.compile(
    rf"(?:^|/)(?:(?:langs?|languages)/(?:{_LOCALES})|(?:locales?|i18n|l10n|translations)/(?:{_LOCALES}|cs|el|id|pl|sv))"
    r"(?:[-_@](?:(?-i:[A-Z]{2})|br|pt|cn|tw|hk|mx|es|han[st]|latn|latin|cyrl)){0,2}[./]",
    re.IGNORECASE,
)


def reasons_in_path(path: str) -> Iterator[str]:
    """Yield each reason that a path gives to leave its file out, the most telling first."""
    *folders, name = path.split("/")
    language = language_of_path(name)
    if _COPIED_STYLES.search(path) or (_COPIED_TEXT.fullmatch(name) and language not in code_languages()):
        yield VENDORED
    for reason, pattern in _BY_NAME.items():
        if pattern.fullmatch(name):
            yield reason
    if "__generated__" in folders:
        yield GENERATED
    if not _BUILT_FOLDERS.isdisjoint(folders) and _WEB_FILE.fullmatch(name):
        yield BUILT
    if posixpath.splitext(name)[1][1:].lower() in _ASSETS:
        yield ASSET
    # Beside a test's inputs, such a folder may hold the code that makes them.
    is_sample = not _SAMPLE_FOLDERS.isdisjoint(folders) and (
        language == "html" or language not in code_languages()
    )
    if language in DATA_AND_TRANSLATIONS or is_sample or _TRANSLATION.search(path):
        yield DATA
