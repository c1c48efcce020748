"""`serve`: a model behind the protocols that editors speak. Start reading at pipeline.py."""

from codetune.errors import CodetuneError
from codetune.serve.settings import ServeSettings

__all__ = ["ServeSettings", "serve"]


def serve(settings: ServeSettings) -> None:
    """Answer requests until it is interrupted."""
    try:
        from codetune.serve.pipeline import run  # Late, so that `--help` need not wait for torch.
    except ModuleNotFoundError as error:
        if error.name not in ("fastapi", "starlette", "uvicorn"):
            raise
        raise CodetuneError(
            "Serving needs FastAPI and uvicorn. Install codetune's extra, [serve]."
        ) from error

    run(settings)
