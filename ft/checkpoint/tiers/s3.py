"""The storage backend for S3.

One request moves only about 90 MB/s, so a large file goes in parts, several at a time. Only those
parts are in memory beside the file itself.

Each request is retried here, and the retries of s3fs and botocore are off. Theirs multiply to
minutes in which the watchdog would see no progress.
"""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from ft.base.retry import retry
from ft.checkpoint.format.shards import Buffer
from ft.checkpoint.tiers.backends import Unreachable

T = TypeVar("T")

PART_BYTES = 16 << 20
PARTS_AT_ONCE = 8
_MAX_PARTS = 10_000  # S3's limit for one upload
_TRIES = 7  # about half a minute, unless AWS_MAX_ATTEMPTS gives another number
FIRST_PAUSE_S = 0.5
_LONGEST_PAUSE_S = 16.0
# S3 asks for another try with these codes, although their HTTP status is 400 or 409.
_CODES_TO_RETRY = (
    "RequestTimeout",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "BadDigest",
    "XAmzContentSHA256Mismatch",
)


class S3:
    """A `Backend` for S3. AWS's usual variables and files give the endpoint and credentials.

    Args:
        url: The storage's root, as `s3://BUCKET/PATH`.
        on_progress: Called, on any thread, each time that a request has ended.
    """

    def __init__(self, url: str, on_progress: Callable[[], None]) -> None:
        import fsspec

        self._url = url
        self._root = url.removeprefix("s3://")
        self._bucket, _, self._prefix = f"{self._root}/".partition("/")
        self._on_progress = on_progress
        tries = os.environ.get("AWS_MAX_ATTEMPTS", "")
        self._tries = int(tries) if tries.isdecimal() else _TRIES
        users_options = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        self._fs = fsspec.filesystem(
            "s3",
            use_listings_cache=False,  # other ranks write here too
            skip_instance_cache=True,
            config_kwargs=users_options | {"retries": {"total_max_attempts": 1}},
        )
        self._fs.retries = 1

    def write(self, name: str, content: Buffer, *, exclusive: bool = False) -> None:
        if exclusive:
            self._create(name, bytes(content))
        elif len(content) <= PART_BYTES:
            self._call("put_object", Key=self._prefix + name, Body=bytes(content))
        else:
            self._write_in_parts(name, content)

    def _create(self, name: str, content: bytes) -> None:
        """Write a file only if it does not exist, with a conditional request."""
        try:
            self._call("put_object", Key=self._prefix + name, Body=content, IfNoneMatch="*")
        except Unreachable:
            raise
        except OSError as error:
            path = f"{self._root}/{name}"
            # Each kind of server reports an existing file with another error.
            if self._request(lambda: self._fs.exists(path)):
                raise FileExistsError(path) from error
            raise

    def _write_in_parts(self, name: str, content: Buffer) -> None:
        upload = {"Key": self._prefix + name}
        upload["UploadId"] = self._call("create_multipart_upload", **upload)["UploadId"]
        size = max(PART_BYTES, math.ceil(len(content) / _MAX_PARTS))

        def write_part(start: int) -> dict[str, Any]:
            number = start // size + 1
            body = content[start : start + size]
            reply = self._call("upload_part", **upload, PartNumber=number, Body=body)
            return {"PartNumber": number, "ETag": reply["ETag"]}

        try:
            parts = _in_parallel(write_part, range(0, len(content), size))
            self._call("complete_multipart_upload", **upload, MultipartUpload={"Parts": parts})
        except Unreachable:
            raise  # an abort would fail too. `abort_uploads` finds this upload later.
        except OSError:
            with contextlib.suppress(OSError):
                self._abort(upload["Key"], upload["UploadId"])
            raise

    def read(self, name: str) -> bytearray:
        path = f"{self._root}/{name}"
        size = self._call("head_object", Key=self._prefix + name)["ContentLength"]
        content = bytearray(size)

        def read_part(start: int) -> None:
            end = min(start + PART_BYTES, size)

            def get() -> bytes:
                part = self._fs.cat_file(path, start=start, end=end)
                if len(part) != end - start:
                    raise ConnectionError(f"got {len(part)} bytes in place of {end - start}")
                return part

            content[start:end] = self._request(get)

        _in_parallel(read_part, range(0, size, PART_BYTES))
        return content

    def delete(self, name: str) -> None:
        self._call("delete_object", Key=self._prefix + name)

    def names(self, folder: str = "") -> list[str]:
        try:
            paths = self._request(lambda: self._fs.ls(f"{self._root}/{folder}", detail=False))
        except FileNotFoundError:
            return []
        return [path.rstrip("/").rpartition("/")[2] for path in paths]

    def abort_uploads(self, is_abandoned: Callable[[str], bool]) -> None:
        page_start: dict[str, str] = {}
        while True:
            page = self._call("list_multipart_uploads", Prefix=self._prefix, **page_start)
            for upload in page.get("Uploads", []):
                key = upload["Key"]
                if key.startswith(self._prefix) and is_abandoned(key.removeprefix(self._prefix)):
                    self._abort(key, upload["UploadId"])
            if not page.get("IsTruncated"):
                return
            page_start["KeyMarker"] = page["NextKeyMarker"]
            page_start["UploadIdMarker"] = page["NextUploadIdMarker"]

    def _abort(self, key: str, upload_id: str) -> None:
        with contextlib.suppress(FileNotFoundError):  # it has ended meanwhile
            self._call("abort_multipart_upload", Key=key, UploadId=upload_id)

    def _call(self, method: str, **arguments: Any) -> Any:
        """Make one request of S3's API about our bucket."""
        call = functools.partial(self._fs.call_s3, method, Bucket=self._bucket, **arguments)
        return self._request(call)

    def _request(self, send: Callable[[], T]) -> T:
        """Call `send` until the server answers. Raises Unreachable, or the answer as an OSError."""

        def send_once() -> T:
            try:
                return send()
            finally:
                self._on_progress()

        pauses = [min(FIRST_PAUSE_S * 2**n, _LONGEST_PAUSE_S) for n in range(self._tries - 1)]
        try:
            return retry(send_once, pauses, _is_outage)
        except Exception as error:  # botocore's and aiohttp's errors have no common base class
            cause = str(error.__cause__ or error) or type(error).__name__
            if _is_outage(error):
                raise Unreachable(f"cannot reach {self._url}: {cause}") from error
            if isinstance(error, FileNotFoundError | FileExistsError):
                raise
            # The errno is dropped, as s3fs gives EIO to each answer that it does not know.
            raise OSError(cause) from error


def _is_outage(error: BaseException) -> bool:
    """Return whether the server gave no answer, or one that asks us to come back later."""
    from botocore import exceptions

    # s3fs turns an answer into an OSError, and keeps the original as its cause.
    original = error.__cause__ if isinstance(error.__cause__, exceptions.ClientError) else error
    if isinstance(original, exceptions.ClientError):
        status = original.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        code = original.response.get("Error", {}).get("Code")
        is_server_fault = status >= 500 and code != "NotImplemented"
        return is_server_fault or status in (408, 429) or code in _CODES_TO_RETRY
    if isinstance(error, exceptions.BotoCoreError):  # the others are about settings or credentials
        network = exceptions.ConnectionError, exceptions.HTTPClientError
        return isinstance(error, (*network, exceptions.IncompleteReadError))
    return not isinstance(error, (ValueError, FileNotFoundError, FileExistsError, PermissionError))


def _in_parallel(move_part: Callable[[int], T], starts: Sequence[int]) -> list[T]:
    """Move the parts, a few at a time. After a failure, those that have not begun are dropped."""
    with ThreadPoolExecutor(PARTS_AT_ONCE, "s3") as pool:
        jobs = [pool.submit(move_part, start) for start in starts]
        wait(jobs, return_when=FIRST_EXCEPTION)
        pool.shutdown(cancel_futures=True)
    return [job.result() for job in jobs]  # the parts begin in order, so a failure comes first
