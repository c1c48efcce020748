"""The options of `codetune serve`."""

import ipaddress
import re
from dataclasses import dataclass
from pathlib import Path

from codetune.errors import UsageError
from codetune.options import Options, option, required


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True, kw_only=True)
class ServeSettings(Options):
    model: str = required("Model", "The folder of `tune`, a run, a model folder or a Hub id.")
    backend: str | None = option(None, "Model", "Let the llama-server or vLLM at this URL run the model.")
    backend_api_key: str | None = option(None, "Model", "The key that the backend asks for.")
    trust_remote_code: bool = option(False, "Model", "Run code from the repository that --model names.")
    suffix: bool | None = option(
        None, "Model", "Show the text after the cursor. By default, to a model that has learned FIM."
    )
    prompt_tokens: int | None = option(
        None,
        "Model",
        "The most tokens of a completion's prompt. By default 2,048, or 8,192 on a GPU.",
        low=16,
    )
    min_confidence: float | None = option(
        None,
        "Model",
        "End a completion where its chance of being right falls below this. By default 0.6; 0 for whole lines.",
        low=0,
        high=1,
    )
    repo: Path | None = option(None, "Retrieval", "Draw on the code of this checkout, and follow its edits.")
    exclude: tuple[str, ...] = option((), "Retrieval", "Never retrieve from files that match: 'tests/'.")
    retrieval_tokens: int | None = option(
        None,
        "Retrieval",
        "The most tokens of snippets. By default 1,024 on a GPU; on a CPU 0, or 256 with --backend.",
        low=0,
    )
    host: str = option("127.0.0.1", "Listening", "The address. Any but this machine's own needs --api-key.")
    port: int = option(8012, "Listening", "0 takes any that is free.", low=0, high=65_535)
    api_key: str | None = option(None, "Listening", "Answer only requests that bring this key.")

    def _check(self) -> None:
        if self.backend is not None and not re.fullmatch(r"https?://[^/@\s]+(?:/[!-~]*)?", self.backend):
            raise UsageError(
                "--backend takes a URL such as http://127.0.0.1:8080. A key goes in --backend-api-key."
            )
        keys = [key for key in (self.api_key, self.backend_api_key) if key is not None]
        if not all(re.fullmatch("[!-~]+", key) for key in keys):
            raise UsageError("A key is empty, or has spaces or characters beyond ASCII. Choose another.")
        if not (self.api_key or is_loopback(self.host)):
            raise UsageError(f"--host {self.host} lets other machines in, so it needs --api-key.")
