"""The files of a few repositories, as records in no order."""

import random

from tests import tiny

FILES = {
    (f"owner/r{repo}", f"src/pkg/d{number % 2}/m{number}.py"): f"# é {repo}\n"
    + tiny.program(10 * repo + number, 1 + number % 4)
    for repo in range(4)
    for number in range(7)
}
RECORDS = [{"repo": repo, "path": path, "content": text} for (repo, path), text in FILES.items()]
random.Random(0).shuffle(RECORDS)
