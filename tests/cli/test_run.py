"""`opcache run` leaves the job as it is."""

import re
import signal
import sys

import pytest


def test_the_exit_status_and_arguments_are_the_jobs_own(site):
    site.script("result(sys.argv[1:]); sys.exit(37)")
    words = ["--store", "a b", "--", "-h", ""]
    assert site.opcache("run", "--", "python", "job.py", *words, status=37).result == words
    assert site.opcache("run", "python", "job.py", *words, status=37).result == words


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGPIPE, signal.SIGKILL])
def test_a_signal_reaches_the_job_itself(site, number):
    with site.start("opcache", "run", "--", "sh", "-c", "echo $$; exec sleep 600") as job:
        assert int(job.stdout.readline()) == job.pid
        job.send_signal(number)
        assert job.wait(60) == -number


def test_the_environment_gains_only_opcaches_own_variables(site):
    stock, ours = (site.call(*prefix, "env", env={"LANG": "C"}).out.splitlines() for prefix in ([], ["opcache", "run"]))
    own = ("OPCACHE_", "_OPCACHE_", "PYTHONPATH=", "COMPILER_PATH=")
    ours = [re.sub(r"(?<=^PATH=)([^:]*/opcache/loader/watch/tools/\w+:)+", "", line) for line in ours]
    assert {line for line in set(stock) ^ set(ours) if not line.startswith(own)} == set()


def test_an_existing_sitecustomize_still_runs_once_even_under_a_nested_run(site):
    own = site.write("custom/sitecustomize.py", "import sys; sys.runs = getattr(sys, 'runs', 0) + 1")
    site.before_on("PYTHONPATH", own.parent)
    site.script(
        "import sitecustomize as s; result([sys.runs, s.__file__, [p for p in sys.path if 'bootstrap' not in p]])"
    )
    stock = site.call("python", "job.py").result
    assert stock[:2] == [1, str(own)]
    assert site.opcache("run", "--", "opcache", "run", "--", "python", "job.py").result == stock


@pytest.mark.parametrize(
    ("prefix", "code"), [(["opcache", "run", "--"], ""), ([], "import opcache; opcache.activate()")]
)
def test_a_worker_whose_pythonpath_is_its_parents_sys_path_gets_the_loader(site, prefix, code):
    site.script("result('opcache.loader' in sys.modules)", "worker.py")
    start = "os.execve(sys.executable, [sys.executable, 'worker.py'], {**os.environ, 'PYTHONPATH': ':'.join(sys.path)})"
    site.script(f"{code}\n{start}")
    assert site.call(*prefix, "python", "job.py").result is True


def test_a_python_that_never_imports_torch_gets_two_small_modules_and_no_output(site):
    site.script("result(sorted(sys.modules))")
    stock, ran = site.call("python", "job.py").result, site.run()
    assert set(ran.result) - set(stock) - {"sitecustomize"} == {"opcache", "opcache.loader"}
    assert ran.err == ""


def test_a_python_of_another_environment_gets_the_loader_and_nothing_else(site):
    site.call(sys.executable, "-m", "venv", "--without-pip", "other")
    site.script(
        "from importlib.util import find_spec; result(['opcache.loader' in sys.modules, bool(find_spec('rich'))])"
    )
    assert site.opcache("run", "--", "other/bin/python", "job.py", env={"PYTHONPATH": None}).result == [True, False]
