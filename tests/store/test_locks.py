"""Locks under NFS's rule, in a folder that users share."""

import errno
import fcntl
import os
import stat

import pytest

from opbench.jit import cache
from opbench.store.writing import locked


@pytest.fixture
def become_another_user(monkeypatch):
    """Returns a function. As flock(2) says of NFS, an exclusive lock needs a descriptor open for writing."""
    flock, real_open = fcntl.flock, os.open

    def nfs_flock(descriptor, operation):
        if operation & fcntl.LOCK_EX and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        flock(descriptor, operation)

    def open_as_another(path, flags, *more, **options):
        writes = flags & os.O_ACCMODE != os.O_RDONLY and not flags & os.O_EXCL
        if writes and os.path.isfile(path) and not os.stat(path).st_mode & stat.S_IWOTH:  # noqa: PTH113, PTH116
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return real_open(path, flags, *more, **options)

    monkeypatch.setattr(fcntl, "flock", nfs_flock)
    umask = os.umask(0o022)
    yield lambda: monkeypatch.setattr(os, "open", open_as_another)
    os.umask(umask)


def test_other_users_take_turns_with_a_lock(tmp_path, become_another_user):
    with locked(tmp_path / "lock", wait=True):
        become_another_user()
    with locked(tmp_path / "lock", wait=False) as first, locked(tmp_path / "lock", wait=False) as second:
        assert (first, second) == (True, False)


def test_a_lock_that_only_its_owner_may_write_still_waits_for_the_owner(tmp_path, become_another_user):
    (tmp_path / "lock").touch()
    with locked(tmp_path / "lock", wait=True):
        become_another_user()
        with locked(tmp_path / "lock", wait=False) as is_ours:
            assert not is_ours
    with locked(tmp_path / "lock", wait=False) as is_ours:
        assert is_ours


def test_another_user_can_make_a_build_that_failed(tmp_path, monkeypatch, become_another_user):
    monkeypatch.setattr(cache, "cache_folder", lambda: tmp_path)
    with pytest.raises(ZeroDivisionError):
        cache.cached("kernel", ["key"], ".txt", lambda path: 1 / 0)
    become_another_user()
    cache.cached("kernel", ["key"], ".txt", lambda path: path.touch())
    assert len(list(tmp_path.glob("kernel-*.txt"))) == 1
