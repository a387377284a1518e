"""Keeps compiled libraries on disk, where the processes of one user share them.

A file is named by its key and by a digest of its bytes. So a damaged one is never loaded, and
processes that write at once need no lock.
"""

import ctypes
import hashlib
import os
import stat
import tempfile
import warnings
from pathlib import Path

_WRITABLE_BY_OTHERS = stat.S_IWGRP | stat.S_IWOTH
_OPEN_TO_OTHERS = stat.S_IRWXG | stat.S_IRWXO

_reported: set[Path] = set()


def load(key: str) -> ctypes.CDLL | None:
    try:
        for path in _private_folder().glob(f"{key}-*.so"):
            if _is_own(path.lstat()) and path.name == _name(key, path.read_bytes()):
                return ctypes.CDLL(str(path))
    except OSError as error:  # Loading also raises this on a file system that is mounted noexec.
        _report_once(error)
    return None


def keep(key: str, library: Path) -> None:
    content = library.read_bytes()
    try:
        path = _private_folder() / _name(key, content)
        # The file is replaced and not overwritten, since another process may have it mapped.
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(content)
            draft.chmod(0o600)
            draft.replace(path)
    except OSError as error:
        _report_once(error)


def _name(key: str, content: bytes) -> str:
    return f"{key}-{hashlib.sha256(content).hexdigest()[:24]}.so"


def _location() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jaxopt_ext")


def _private_folder() -> Path:
    """Returns the cache's folder, which it creates if need be. Raises unless that is private.

    Whoever could write to it, or rename a folder above it, could run code as this user.
    """
    if not _location().is_absolute():
        raise FileNotFoundError("it is not an absolute path")
    folder = Path(os.path.realpath(_location()))
    for parent in reversed(folder.parents):
        status = _status_once_made(parent)
        if status.st_uid not in (0, os.geteuid()):
            raise PermissionError(f"{parent} belongs to another user")
        is_sticky = status.st_mode & stat.S_ISVTX  # As in /tmp, only its owner renames an entry.
        if status.st_mode & _WRITABLE_BY_OTHERS and not is_sticky:
            raise PermissionError(f"other users can write to {parent}")
    status = _status_once_made(folder)
    if status.st_uid != os.geteuid():
        raise PermissionError(f"{folder} belongs to another user")
    if status.st_mode & _OPEN_TO_OTHERS:
        raise PermissionError(f"{folder} is open to other users, and needs the mode 700")
    return folder


def _is_own(library: os.stat_result) -> bool:
    """Checks the file too, since it may date from a time when others could write to the folder."""
    return library.st_uid == os.geteuid() and not library.st_mode & _WRITABLE_BY_OTHERS


def _status_once_made(folder: Path) -> os.stat_result:
    """Creates the folder and returns its status. A link that was put there is not followed."""
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder.lstat()


def _report_once(error: OSError) -> None:
    if _location() not in _reported:
        _reported.add(_location())
        warnings.warn(
            f"jaxopt_ext cannot use its cache of kernels, {_location()}, so each process compiles "
            f"them again: {error}. Mend that, or set XDG_CACHE_HOME to a folder of your own.",
            stacklevel=1,
        )
