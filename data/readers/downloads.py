"""Downloads `data.url` into the cache. Its credentials are used, and are never stored or shown."""

import base64
import hashlib
import http.client
import urllib.parse
import urllib.request
from pathlib import Path

from data.config import CorpusError, DataConfig
from ft.base import credentials, durable, remote
from ft.base.lease import Lease, do_once


def download(config: DataConfig, cache: Path) -> Path:
    """Download `config.url` into the cache unless it is there, and return the file."""
    url = config.url
    assert url and config.sha256
    shown = credentials.hide(url)
    target = cache / f"download-{config.sha256}.txt"

    def fetch_and_check(_: Lease) -> None:
        if credentials.are_hidden_in(url):
            raise CorpusError(
                f"the cache lacks {shown}, and a run stores no credentials. Give data.url again"
            )
        draft = durable.new_draft(target)
        try:
            checksum = remote.retrying(lambda: _fetch(url, draft))
            if checksum != config.sha256:
                raise ValueError(f"its sha256 is {checksum}, not {config.sha256}")
            # A second copy must not replace the first, whose times are in its corpus's cache key.
            durable.publish(draft, target)
        except http.client.InvalidURL:  # its message repeats a part of the URL
            raise CorpusError("data.url is not a valid URL; percent-encode its symbols") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            remote.raise_if_outage(error, shown)
            raise CorpusError(
                f"cannot fetch {shown}: {error}. Pass a copy of it as data.path=FILE"
            ) from error
        finally:
            draft.unlink(missing_ok=True)
        durable.remove_drafts(target)

    do_once(target, f"download {shown}", fetch_and_check, lock=target.with_suffix(".lock"))
    return target


def _request_for(url: str) -> urllib.request.Request:
    """Move a web address's user and password into a header, which urllib does not do itself."""
    parts = urllib.parse.urlsplit(url)
    user, _, host = parts.netloc.rpartition("@")
    if not user or parts.scheme not in ("http", "https"):
        return urllib.request.Request(url)
    request = urllib.request.Request(parts._replace(netloc=host).geturl())
    pair = urllib.parse.unquote_to_bytes(user if ":" in user else f"{user}:")
    # A redirect may lead to another host, which must not get the password.
    request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(pair).decode()}")
    return request


def _fetch(url: str, file: Path) -> str:
    """Copy `url` to `file`, and return the SHA-256 of its bytes."""
    checksum = hashlib.sha256()
    with urllib.request.urlopen(_request_for(url), timeout=30) as reply, file.open("wb") as out:
        while chunk := reply.read(1 << 20):
            checksum.update(chunk)
            out.write(chunk)
        # urllib takes a broken connection for the file's end. `length` is what was still to come.
        if getattr(reply, "length", None):
            raise ConnectionError(f"the connection broke, with {reply.length:,} bytes to go")
    return checksum.hexdigest()
