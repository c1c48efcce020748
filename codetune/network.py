"""fsspec filesystems with timeouts and retries, and their errors as CodetuneError."""

import errno
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from http import HTTPStatus
from time import sleep
from typing import Any, TypeVar

from codetune.errors import CodetuneError

log = logging.getLogger(__name__)

T = TypeVar("T")

_CREDENTIAL = re.compile(r"(?<=://)[^/]*@|\?.*|#.*=.*", re.DOTALL)  # In a store, a key may hold # or ;.
_AFTER_THE_PATH = re.compile(r"#.*|;[^/]*=.*", re.DOTALL)
_NO_CREDENTIALS = re.compile(
    r"(?:No|Partial)CredentialsError|CredentialRetrievalError|ProfileNotFound|\w*(?:SSO|TokenRetrieval)\w*"
)
_PAUSES = (1, 3, 10, 30)
_PAUSE_WHEN_LIMITED = 100  # The Hub counts requests in windows of five minutes.
_SECONDS_OF_SILENCE = 300
_LONGEST_PAUSE = 3600


def is_url(name: str) -> bool:
    return re.match(r"[A-Za-z][\w+.-]+://", name) is not None


def is_web_url(name: str) -> bool:
    """Tell whether a URL is a web server's, which need not serve ranges, list a folder or take a file."""
    return name.startswith(("http://", "https://"))


def redact_url(name: str) -> str:
    """Return a URL without the parts that may hold a credential."""
    name = _CREDENTIAL.sub("", name) if is_url(name) else name
    return _AFTER_THE_PATH.sub("", name) if is_web_url(name) else name


def filesystem_of(url: str, **options: Any) -> tuple[Any, str]:
    """Return fsspec's file system for a URL, and the path in it."""
    import fsspec

    if is_web_url(url):
        import aiohttp

        # By default it gives a whole download five minutes, and ignores HTTPS_PROXY.
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=_SECONDS_OF_SILENCE)
        options["client_kwargs"] = {"timeout": timeout, "trust_env": True}
    elif url.startswith("hf://"):
        limit_hub_waits()
    try:
        filesystem, path = fsspec.core.url_to_fs(url, **options)
    except ImportError as error:
        raise CodetuneError(
            f"{redact_url(url)} needs another package ({error}). For s3://, install codetune's extra, [s3]."
        ) from error
    except ValueError as error:
        raise CodetuneError(
            f"{redact_url(url)} is no URL that fsspec knows. Try s3://, hf:// or https://."
        ) from error
    return filesystem, path


Version = tuple[tuple[str, str], ...]

_VERSION_FIELDS = ("size", "ETag", "etag", "Last-Modified", "Content-MD5", "Digest", "md5Hash", "mtime")


def version_of(info: dict[str, Any]) -> Version:
    """Return what a store says of a file that changes with its content."""
    return tuple((name, str(info[name])) for name in _VERSION_FIELDS if info.get(name) is not None)


def has_changed(version: Version, info: dict[str, Any]) -> bool:
    """Compare a file's earlier version with what a store says now. A listing may give other fields than a lookup."""
    now = dict(version_of(info))
    return any(now.get(name, value) != value for name, value in version)


def limit_hub_waits() -> None:
    """Give the Hub's client a timeout, since most of its calls would wait for a silent server for ever."""
    from huggingface_hub import get_session

    hooks = get_session().event_hooks["request"]
    if _fill_in_timeouts not in hooks:
        hooks.append(_fill_in_timeouts)


def _fill_in_timeouts(request: Any) -> None:
    given = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {name: value or _SECONDS_OF_SILENCE for name, value in given.items()}


def with_retries(call: Callable[[], T], only_if_limited: bool = False, also_if_explained: bool = False) -> T:
    """Repeat a call after errors that may be temporary, or with `only_if_limited` only after a rate limit.

    A CodetuneError is not retried. With `also_if_explained`, one that was raised from another error is judged by
    that cause instead.
    """

    def may_pass(error: BaseException) -> bool:
        if isinstance(error, CodetuneError) and not (also_if_explained and error.__cause__):
            return False
        if _is_lasting(error):
            return False
        return _status(error) == HTTPStatus.TOO_MANY_REQUESTS or not only_if_limited

    def wait(error: Exception, pause: float) -> None:
        if _status(error) == HTTPStatus.TOO_MANY_REQUESTS:
            pause = _pause_asked_for(error)
            log.info("The server limits requests. Waiting %d s.", pause)
        sleep(pause)

    return retried(call, may_pass, _PAUSES, wait)


def retried(
    call: Callable[[], T],
    may_pass: Callable[[BaseException], bool],
    pauses: Sequence[float],
    wait: Callable[[Exception, float], None],
) -> T:
    """Try a call once, and again after each of the pauses, while `may_pass` says that its error is temporary."""
    for pause in pauses:
        try:
            return call()
        except Exception as error:
            if not may_pass(error):
                raise
            wait(error, pause)
    return call()


def _pause_asked_for(error: BaseException) -> int:
    """Return the seconds in Retry-After, or in the Hub's RateLimit header, where `t` is the time to its next window."""
    headers = _response_headers(error)
    retry_after = re.fullmatch(r"(\d+)", headers.get("Retry-After", ""))
    asked = retry_after or re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))
    return min(int(asked[1]) + 1, _LONGEST_PAUSE) if asked else _PAUSE_WHEN_LIMITED


def _response_headers(error: BaseException) -> Any:
    """Return the first headers among an error's causes. A client keeps them on its response or on the error."""
    for link in _causes(error):
        for holder in (getattr(link, "response", None), link):
            if headers := getattr(holder, "headers", None):
                return headers
    return {}


def explained(name: str, error: Exception) -> CodetuneError:
    """Return a client's error with its cure. The client's own text is not quoted, since it may hold a token."""
    *_, cause = _causes(error)
    status = _status(error)
    if any(type(link).__name__ == "GatedRepoError" for link in _causes(error)):
        cure = (
            "It is gated. Accept its terms on the Hub, then run `hf auth login` on each machine that reads it"
        )
    elif _lacks_credentials(error):
        cure = "It needs AWS credentials. Run `aws configure`, or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
    elif _is_lasting(error):
        cure = "Check the name, and your credentials on each machine that needs them"
    elif status == HTTPStatus.TOO_MANY_REQUESTS:
        cure = "The server limits requests. Wait, then run the same command again to carry on"
    else:
        cure = "Check the network, then run the same command again to carry on"
    reason = f"status {status}" if status else type(cause).__name__
    return CodetuneError(f"{name} could not be reached ({reason}). {cure}.")


def _is_lasting(error: BaseException) -> bool:
    """Tell whether trying again is useless, as after most 4xx statuses, a missing file or a full disk.

    fsspec reports any failure of a web server as FileNotFoundError, so the status or the root cause decides.
    """
    if _lacks_credentials(error) or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        return True
    if status := _status(error):
        is_client_error = status < HTTPStatus.INTERNAL_SERVER_ERROR
        return is_client_error and status not in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
    *_, cause = _causes(error)
    return isinstance(cause, FileNotFoundError | PermissionError) or isinstance(error, PermissionError)


def _lacks_credentials(error: BaseException) -> bool:
    return any(_NO_CREDENTIALS.fullmatch(type(link).__name__) for link in _causes(error))


def _status(error: BaseException) -> int | None:
    """Return the first HTTP error status among an error's causes. Each client keeps it in another place."""
    for link in _causes(error):
        response = getattr(link, "response", None)
        if type(link).__name__ == "HttpError":  # gcsfs, for most statuses.
            status = getattr(link, "code", None)
        elif type(link) is OSError and str(link).startswith("Forbidden"):  # gcsfs, for 403.
            status = 403
        elif isinstance(response, dict):  # botocore.
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            status = getattr(response, "status_code", None) or getattr(link, "status", None)
        if isinstance(status, int) and status >= 400:
            return status
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
