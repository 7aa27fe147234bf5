"""Each rank uploads its own files of a checkpoint while training goes on."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from paceline.protocol.messages import UploadRequest
from paceline.workers.runtime.checkpoint_files import open_url


class ShardUpload:
    def __init__(self, request: UploadRequest, names: Iterable[str]) -> None:
        thread = ThreadPoolExecutor(1)  # With one of its own, an upload that hangs holds up no later one.
        self._sending = thread.submit(_send, request, list(names))
        thread.shutdown(wait=False)

    def result(self) -> list[str] | None:
        """Returns the names once all are sent, and raises what the sending raised."""
        return self._sending.result() if self._sending.done() else None


def _send(request: UploadRequest, names: list[str]) -> list[str]:
    """It makes no folder, so a `file://` URL that this node has not mounted fills no local disk."""
    files, root = open_url(request.url)
    for name in names:
        files.put_file(str(request.folder / name), f"{root}/{request.target}/{name}")
    return names
