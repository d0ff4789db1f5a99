"""Downloads from Hugging Face, with every failure as one exception class."""

from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError

REFUSAL_STATUS_CODES = (401, 403, 404, 410, 451)


class DownloadError(Exception):
    """A download did not finish. `is_refusal` says that the hub denied it, so that a retry would fail too."""

    def __init__(self, repository: str, cause: str, is_refusal: bool = False) -> None:
        hint = "" if is_refusal else " Run it again to resume."
        super().__init__(f"Cannot fetch {repository} ({cause}).{hint}")
        self.is_refusal = is_refusal


def is_refusal(error: BaseException | None) -> bool:
    """Return whether `error`, or an error that caused it, is a response with one of REFUSAL_STATUS_CODES."""
    if isinstance(error, HfHubHTTPError):
        return error.response.status_code in REFUSAL_STATUS_CODES
    return error is not None and is_refusal(error.__cause__)


def download_snapshot(repository: str, **options: Any) -> Path:
    """Call `snapshot_download`. If the hub is unreachable, that may return a directory that is incomplete."""
    try:
        return Path(str(snapshot_download(repository, **options)))
    except Exception as error:  # Its HTTP client and its Xet client raise classes that have no other common base.
        first_line = str(error).strip().partition("\n")[0]
        raise DownloadError(repository, first_line or type(error).__name__, is_refusal(error)) from error
