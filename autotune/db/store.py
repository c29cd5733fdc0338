"""Where databases are, and reading and changing their files safely."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from autotune import paths
from autotune.db.format import Sheet, dump_sheet, read_sheet
from autotune.errors import DatabaseError
from autotune.spec.yamlio import MAX_BYTES

PathLike = str | os.PathLike[str]
BUNDLED = paths.BUNDLE / "tuning_db"


def locate(db: PathLike | None, spec_folder: Path | None) -> list[Path]:
    """The databases to read, in order. The first is the one written."""
    listed = [db] if db else os.environ.get("AUTOTUNE_DB", "").split(os.pathsep)
    roots = [Path(os.path.expanduser(root)).resolve() for root in listed if root]
    installed = spec_folder and paths.INSTALLED and spec_folder.is_relative_to(paths.PACKAGE)
    if spec_folder and not (roots or installed):
        above = (folder / "tuning_db" for folder in (spec_folder, *spec_folder.parents))
        roots = [root.resolve() for root in above if os.path.isdir(root)][:1]
    roots = roots or [paths.user_data() / "tuning_db"]
    return list(dict.fromkeys(roots + [BUNDLED] * paths.INSTALLED))


def files(root: Path, kernel: str | None = None, hardware: str | None = None) -> list[Path]:
    """A database's files, as paths below its root."""

    def folders(parent: Path) -> list[Path]:
        try:
            return [path for path in parent.iterdir() if path.name[0] != "." and path.is_dir()]
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as problem:
            raise DatabaseError(f"{parent}: cannot be read: {problem.strerror}") from None

    name, tops = f"{kernel}.yaml", [root / hardware] if hardware else folders(root)
    drivers = (d for top in tops for d in folders(top))
    found = (p for d in drivers for p in ([d / name] if kernel else d.glob("[!.]*.yaml")))
    return sorted(path.relative_to(root) for path in found if os.path.lexists(path))


def _inside(root: Path, relative: Path) -> Path:
    path = root / relative
    if any((root / part).is_symlink() for part in (relative, *relative.parents[:-1])):
        raise DatabaseError(f"{path}: is reached by a symbolic link; a database holds plain files")
    if path.exists() and not path.is_file():
        raise DatabaseError(f"{path}: is not a plain file; remove it")
    return path


def read(root: Path, relative: Path, words: tuple[bytes, ...] = ()) -> Sheet | None:
    """None if there is no such file, or if it has none of the `words`."""
    try:
        path = _inside(root, relative)
        stat = path.stat()
        if words and stat.st_size <= MAX_BYTES and not any(map(path.read_bytes().count, words)):
            return None
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as problem:
        raise DatabaseError(f"{root / relative}: cannot be read: {problem.strerror}") from None
    sheet = _parsed(path, (stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_size))
    if sheet.path != relative:
        raise DatabaseError(f"{path}: by its contents it belongs at {sheet.path}; move it there")
    return sheet


@lru_cache(maxsize=256)
def _parsed(path: Path, stamp: tuple[int, ...]) -> Sheet:
    return read_sheet(path)


def read_all(root: Path, hardware: str | None = None) -> list[Sheet]:
    return [sheet for relative in files(root, None, hardware) if (sheet := read(root, relative))]


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The lock dies with its process, and its file does not stay to be committed."""
    from filelock import FileLock, UnixFileLock

    with FileLock(folder / ".lock", mode=0o666) as lock:
        try:
            yield
        finally:
            if isinstance(lock, UnixFileLock):  # the others remove their file themselves
                os.unlink(lock.lock_file)


def sync_folder(folder: Path) -> None:
    with suppress(PermissionError):  # Windows opens no folder
        descriptor = os.open(folder, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def write_atomically(path: Path, content: str | bytes) -> None:
    """After a crash or a full disk, the file is as it was or as it should be."""
    data = content.encode() if isinstance(content, str) else content
    if path.exists() and not path.is_file():  # a pipe or a terminal
        path.write_bytes(data)
        return
    try:
        with _locked((path := path.resolve()).parent):
            _replace(path, data)
    except OSError as problem:
        raise OSError(problem.errno, problem.strerror, str(path)) from None


def keep_in_cache(path: Path, content: str | bytes) -> None:
    """What is kept there can be made again, so a cache that cannot be written is no error."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)


def _replace(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{path.name}.tmp")
    try:
        draft.unlink(missing_ok=True)
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            draft.chmod(path.stat().st_mode)
        draft.replace(path)
        sync_folder(path.parent)
    finally:
        with suppress(OSError):
            draft.unlink()


def update(root: Path, blank: Sheet, change: Callable[[Sheet], Sheet]) -> Path:
    """Change the file for `blank`'s kernel and device, as it is now. An emptied file is removed."""
    path = root / blank.path
    if paths.INSTALLED and root == BUNDLED:
        raise DatabaseError(f"{root}: is part of the installed package; choose another with --db")
    try:
        _inside(root, blank.path).parent.mkdir(parents=True, exist_ok=True)
        with _locked(path.parent):
            _parsed.cache_clear()
            before = read(root, blank.path) or blank._replace(entries=(), rejected=())
            after = change(before)
            if not (after.entries or after.rejected):
                path.unlink(missing_ok=True)
            elif after != before:
                if len(data := dump_sheet(after).encode()) > MAX_BYTES:
                    raise DatabaseError(f"{path}: would be too large to read; prune it first")
                _replace(path, data)
    except OSError as problem:
        raise DatabaseError(
            f"{path}: cannot be written: {problem.strerror}; the database is unchanged. "
            "Mend that, or choose another with --db"
        ) from None
    return path
