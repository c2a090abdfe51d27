import errno
import os
import stat
import struct
import tempfile

import pytest
from samples import add, archive, request, search

from opcache.model.errors import StoreError
from opcache.store import folder
from opcache.store.folder import FolderStore
from opcache.store.layout import builds_in
from opcache.store.remove import Inventory

ONE = archive()


def failing(monkeypatch, name, number, times=10**9, after=False):
    """Make a function of `os` fail, for a file system or a moment that we cannot have for real."""
    real, calls = getattr(os, name), []

    def call(*arguments, **options):
        calls.append(arguments)
        if len(calls) > times:
            return real(*arguments, **options)
        if after:
            real(*arguments, **options)
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, name, call)


def as_user(user, action, groups=(5000,)):
    if not (child := os.fork()):
        status = 1
        try:
            os.setgroups(groups), os.setgid(user), os.setuid(user), os.umask(0o077)
            action()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_publishing_again_keeps_the_first_file(store):
    add(store, ONE)
    inode = os.stat(f"{store.location}/{ONE.build.path}").st_ino
    add(store, ONE)
    assert os.stat(f"{store.location}/{ONE.build.path}").st_ino == inode


@pytest.mark.parametrize(("root", "file"), [(0o2770, 0o660), (0o755, 0o644), (0o1777, 0o644), (0o700, 0o600)])
@pytest.mark.parametrize("umask", [0o077, 0])
def test_what_is_published_has_the_stores_permissions_whatever_the_umask(store, root, file, umask):
    os.mkdir(store.location)
    os.chmod(store.location, root)
    before = os.umask(umask)
    try:
        add(store, ONE)
    finally:
        os.umask(before)
    modes = [
        stat.S_IMODE(os.stat(f"{store.location}/{path}").st_mode) for path in ("v1", ONE.build.folder, ONE.build.path)
    ]
    assert modes == [root, root, file]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be other users")
@pytest.mark.parametrize("mode", [0o770, 0o2770])
def test_users_of_one_group_add_to_refresh_and_remove_each_others_builds(mode):
    with tempfile.TemporaryDirectory(dir="/tmp") as location:
        os.chown(location, 0, 5000), os.chmod(location, mode)
        store, second = FolderStore(location), archive(cpu="x86-64-v3")
        as_user(5001, lambda: add(store, ONE))
        os.utime(f"{location}/{ONE.build.path}", (1, 1))
        as_user(5002, lambda: (add(store, second), store.read(ONE.build.path, 9), store.touch(ONE.build.path)))
        assert min(one.used for one in builds_in(store)) > 1
        as_user(5001, lambda: store.delete(second.build.path))
        assert [one.build for one in builds_in(store)] == [ONE.build]


@pytest.mark.parametrize(
    ("name", "number", "options"),
    [
        ("link", errno.EPERM, {}),
        ("link", errno.EEXIST, {"after": True}),
        ("rename", errno.EPERM, {}),
        ("fchmod", errno.ENOSYS, {}),
        ("fsync", errno.ESTALE, {"times": 2}),
        ("scandir", errno.ESTALE, {"times": 2}),
        ("open", errno.ESTALE, {"times": 2}),
        ("fstat", errno.ESTALE, {"times": 2}),
    ],
)
def test_it_works_without_links_or_modes_and_through_estale(store, monkeypatch, name, number, options):
    failing(monkeypatch, name, number, **options)
    assert store.create(ONE.build.path, ONE.data)
    assert not store.create(ONE.build.path, b"other")
    assert next(search(store)[0].accepted()).archive == ONE
    assert os.listdir(f"{store.location}/{ONE.build.folder}") == [os.path.basename(ONE.build.path)]


def test_estale_that_lasts_is_a_failure_of_the_store_and_not_damage(store, monkeypatch):
    add(store, ONE)
    monkeypatch.setattr(folder, "_PAUSES", (0, 0))
    failing(monkeypatch, "fstat", errno.ESTALE)
    found, _ = search(store)
    accepted = list(found.accepted())
    monkeypatch.undo()
    assert (accepted, found.rejected) == ([], [])
    assert found.failures == [f"cannot read the store {store.location}: stale file handle"]


def test_a_pipe_under_an_archives_name_does_not_hang_a_reader(store):
    os.makedirs(f"{store.location}/{ONE.build.folder}")
    os.mkfifo(f"{store.location}/{ONE.build.path}")
    found, warnings = search(store)
    assert not list(found.accepted())
    assert "not a regular file" in warnings[0]


def test_a_store_that_is_a_file_is_said_to_be(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match="not a directory"):
        list(builds_in(FolderStore(str(tmp_path / "file"))))


def test_a_link_does_not_lead_gc_out_of_the_store(store, tmp_path):
    elsewhere = archive(request("elsewhere"))
    add(store, ONE), add(FolderStore(str(tmp_path / "theirs")), elsewhere)
    os.symlink(tmp_path / "theirs/v1/deepspeed-op/elsewhere", f"{store.location}/v1/deepspeed-op/elsewhere")
    assert list(Inventory(store).builds) == [ONE.build]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be other users")
@pytest.mark.parametrize(("mode", "with_acl"), [(0o2750, True), (0o750, True), (0o775, False)])
def test_nobody_may_write_beneath_a_store_who_may_not_write_to_it(mode, with_acl):
    def may(reads):
        for path in (f"{location}/{ONE.build.folder}", f"{location}/{ONE.build.path}"):
            assert (os.access(path, os.R_OK), os.access(path, os.W_OK)) == (reads, False)

    with tempfile.TemporaryDirectory(dir="/tmp") as location:
        os.chown(location, 0 if with_acl else 5001, 5000), os.chmod(location, mode)
        if with_acl:  # as after `setfacl -m user:5001:rwx`
            entries = [(1, 7, -1), (2, 7, 5001), (4, 5, -1), (16, 7, -1), (32, 0, -1)]
            acl = b"\2\0\0\0" + b"".join(struct.pack("<HHi", *entry) for entry in entries)
            os.setxattr(location, "system.posix_acl_access", acl)
        as_user(5001, lambda: add(FolderStore(location), ONE), groups=[])
        as_user(5002, lambda: may(reads=not with_acl), groups=[5001])
        if with_acl:
            as_user(5003, lambda: may(reads=True))
