"""A message never changes how a process ends, whatever has become of its stderr."""

import pytest

BROKEN_PIPE = "reader, writer = os.pipe(); os.dup2(writer, 2); os.close(reader)"
FULL_DISK = "os.dup2(os.open('/dev/full', os.O_WRONLY), 2)"
TEE = """
class Tee:
    files = [sys.stderr, open('/dev/full', 'w')]
    def write(self, text): [file.write(text) for file in self.files]
    def flush(self): [file.flush() for file in self.files]
sys.stderr = Tee()
"""
UNREAD_PIPE = """
import opcache.host.stderr
opcache.host.stderr._SECONDS = 0.01
reader, writer = os.pipe()
os.dup2(writer, 2)
os.write(2, bytes(__import__('fcntl').fcntl(writer, 1032)))  # F_GETPIPE_SZ
"""
SAY = "\nfrom opcache.host.stderr import say\nsay('one'), atexit.register(say, 'two')\n"


@pytest.mark.parametrize(
    "change",
    [
        FULL_DISK,
        BROKEN_PIPE,
        f"import signal; signal.signal(signal.SIGPIPE, signal.SIG_DFL); {BROKEN_PIPE}",
        UNREAD_PIPE,
        "os.close(2)",
        "sys.stderr.close()",
        "sys.stderr = None",
        "sys.stderr = open('/dev/full', 'w')",
        TEE,
    ],
)
def test_the_exit_status_stays_0(site, change):
    site.script(f"{change}{SAY}result('ended')")
    assert site.call("python", "job.py").result == "ended"


def test_a_file_that_got_the_number_of_a_closed_stderr_is_not_written_to(site):
    log = "from opcache.loader.events import append_line\nappend_line('/dev/stderr', 'an event')\n"
    site.script(f"os.close(2)\nown = open('own', 'w'){SAY}{log}result(own.fileno())")
    assert site.call("python", "job.py").result == 2
    assert (site.folder / "own").read_text() == ""


def test_a_redirection_is_followed(site):
    site.script(
        f"import io; sys.stderr = io.StringIO(){SAY}result(sys.stderr.getvalue()); sys.stderr = open('log', 'w')"
    )
    assert site.call("python", "job.py").result == "opcache: one\n"
    assert (site.folder / "log").read_text() == "opcache: two\n"


@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-"])
def test_a_command_keeps_its_status_and_its_stdout(site, redirection):
    assert site.call("sh", "-c", f"opcache show nothing {redirection}", status=2).out == ""
