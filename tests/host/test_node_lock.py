"""The node lock keeps its promises with filelock, and where filelock is missing or too old."""

import errno
import fcntl
import logging
import os
import sys
import textwrap
import threading
import time
import types

import pytest

from opcache.host.node_lock import _lock_functions, node_lock

JOB = """
import fcntl
from opcache.host.node_lock import node_lock
def is_held():
    with open("lock") as file:
        try: fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError: return True
    return False
"""


@pytest.fixture(params=["installed", "missing", "too old"])
def filelock_state(request):
    return request.param


@pytest.fixture
def lock(tmp_path, monkeypatch, filelock_state):
    """The path of a lock for use in this process."""
    if filelock_state != "installed":
        monkeypatch.setitem(sys.modules, "filelock", None if filelock_state == "missing" else types.ModuleType("old"))
    _lock_functions.cache_clear()
    yield tmp_path / "locks/lock"
    _lock_functions.cache_clear()


@pytest.fixture
def run(site, filelock_state):
    """Run code in a process of its own, and return its result."""
    if filelock_state != "installed":
        site.write("filelock.py", "raise ModuleNotFoundError" if filelock_state == "missing" else "")

    def run(code):
        ran = site.call("python", site.script(JOB + textwrap.dedent(code)))
        assert ran.err == ""
        return ran.result

    return run


def is_held(path):
    with open(path) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@pytest.mark.skipif(sys.version_info < (3, 10), reason="filelock has lock_descriptor only for Python 3.10 and later")
def test_filelock_takes_the_lock_and_is_not_imported_before(site):
    site.script("""
        from opcache.host.node_lock import node_lock
        early, calls = "filelock" in sys.modules, []
        import filelock
        filelock.lock_descriptor = lambda *_, **__: calls.append("lock") or True
        filelock.unlock_descriptor = lambda _: calls.append("unlock")
        with node_lock("./lock", 1, print):
            result([early, calls.copy()])
        assert calls == ["lock", "unlock"]
    """)
    assert site.call("python", "job.py").result == [False, ["lock"]]


def test_a_wait_for_a_lock_is_bounded_and_names_the_holder(lock, monkeypatch):
    monkeypatch.setattr("opcache.host.node_lock.PATIENCE", 0)
    holders = []
    with node_lock(str(lock), 1, holders.append), node_lock(str(lock), 0.05, holders.append):
        assert holders == [str(os.getpid())]


def test_a_waiter_that_gives_up_leaves_the_lock_held(lock):
    with node_lock(str(lock), 1, pytest.fail):
        with node_lock(str(lock), 0, pytest.fail):
            pass
        assert is_held(lock)


def test_the_lock_and_a_plain_flock_on_its_path_exclude_each_other(lock, monkeypatch):
    """Earlier releases of opcache take a plain flock, and may share the node."""
    monkeypatch.setattr("opcache.host.node_lock.PATIENCE", 0)
    with node_lock(str(lock), 1, pytest.fail):
        assert is_held(lock)
    holders = []
    with lock.open("r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        lock.write_text(f"{123:<12}")
        with node_lock(str(lock), 0.05, holders.append):
            assert holders == ["123"]


def test_threads_exclude_each_other(lock):
    steps = []

    def work():
        with node_lock(str(lock), 60, print):
            steps.append("in")
            time.sleep(0.02)
            steps.append("out")

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert steps == ["in", "out"] * 4


def test_the_file_and_its_folder_are_private_and_alone(lock):
    umask = os.umask(0)
    try:
        with node_lock(str(lock), 1, pytest.fail):
            pass
    finally:
        os.umask(umask)
    assert [path.stat().st_mode & 0o777 for path in (lock.parent, *lock.parent.iterdir())] == [0o700, 0o600]


def test_an_error_in_the_block_is_raised_and_frees_the_lock(lock):
    with pytest.raises(TimeoutError, match="the job's"), node_lock(str(lock), 1, pytest.fail):
        raise TimeoutError("the job's")
    assert not is_held(lock)


def test_the_block_runs_when_the_file_cannot_be_made(lock):
    lock.parent.write_text("not a folder")
    with node_lock(str(lock), 60, pytest.fail):
        assert not lock.exists()


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_nobody_waits_where_files_cannot_be_locked(lock, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, "not on this file system")

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr("opcache.host.node_lock.PATIENCE", 0)
    with node_lock(str(lock), 60, pytest.fail), node_lock(str(lock), 60, pytest.fail):
        assert lock.read_text() == ""


def test_nothing_reaches_the_jobs_log(lock, caplog):
    caplog.set_level(logging.NOTSET)
    with node_lock(str(lock), 1, print), node_lock(str(lock), 0.01, print):
        pass
    assert caplog.records == []


def test_a_forked_child_that_leaves_the_block_does_not_release_its_parents_lock(run):
    assert run("""
        with node_lock("./lock", 1, print):
            if os.fork() == 0:
                sys.exit()
            os.wait()
            result(is_held())
    """)


def test_a_child_forked_by_native_code_does_not_keep_a_released_lock(run):
    assert not run("""
        import ctypes
        reader, writer = os.pipe()
        with node_lock("./lock", 1, print):
            if ctypes.PyDLL(None).fork() == 0:
                os.close(writer), os.read(reader, 1), os._exit(0)
        result(is_held())
    """)


def test_a_waiter_whose_descriptor_the_job_reuses_leaves_the_jobs_files_alone(run):
    assert (
        run("""
        import signal
        files = []
        def reuse(*_):
            os.closerange(3, 256)
            files.extend(open(f"{n}.own", "w+") for n in range(20))
        signal.signal(signal.SIGALRM, reuse)
        with node_lock("./lock", 1, print):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            with node_lock("./lock", 60, print):
                pass
        result([file.read() + open(f"/proc/self/fdinfo/{file.fileno()}").read().partition("lock")[1] for file in files])
    """)
        == [""] * 20
    )


def test_a_first_lock_can_be_taken_while_python_exits(run):
    assert run("""
        import atexit, threading
        @atexit.register
        def publish():
            with node_lock("./lock", 1, print):
                result(is_held())
    """)
