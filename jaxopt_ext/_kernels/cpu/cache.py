"""Compiled libraries on disk, shared by the processes of one user.

A file is named by its key and by a digest of its bytes. So a damaged one is never loaded, and
processes that write at once need no lock.
"""

import hashlib
import os
import stat
import tempfile
from pathlib import Path


def find(key: str) -> Path | None:
    try:
        paths = _private_folder().glob(f"{key}-*.so")
        return next((path for path in paths if path.name == _name(key, path.read_bytes())), None)
    except OSError:
        return None


def keep(key: str, library: Path) -> Path | None:
    """The cache's copy of `library`; None if it cannot have one."""
    content = library.read_bytes()
    try:
        path = _private_folder() / _name(key, content)
        # Never written in place: another process may have the file mapped.
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(content)
            return draft.replace(path)
    except OSError:
        return None


def _name(key: str, content: bytes) -> str:
    return f"{key}-{hashlib.sha256(content).hexdigest()[:24]}.so"


def _private_folder() -> Path:
    """Whoever could write there could run code as this user."""
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(base, "jaxopt_ext")
    if not folder.is_absolute():
        raise FileNotFoundError(f"{base} is not an absolute path")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise PermissionError(f"{folder} is open to other users")
    return folder
