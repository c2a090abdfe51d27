"""`warm -- COMMAND` never loses work, and never claims success falsely."""

import os
import shutil
import signal

import pytest
from harness import APART, ROOT, eventually, module

from opcache.recipes.recipe import read_recipe

SAVE = ("warm", "--json", "--save-recipe", "job.toml")
EARLIER = 'ops = ["cpu_adam"]\n'
LOAD = "from torch.utils.cpp_extension import load, load_inline\n"
# Stalls the first compile of ext.cpp, and leaves a file to say so.
STALLING = """\
    #!/bin/bash
    if [[ $* == *-c*ext.cpp* && ! -e {0}/stalled ]]; then touch {0}/stalled; sleep 600; fi
    exec g++ "$@"
"""


def names(site, file="job.toml"):
    return [entry["name"] for entry in read_recipe(str(site.folder / file)).tables["extension"]]


def leftovers(site):
    return list(site.folder.rglob(".opcache-recording-*"))


def without(site, *folders):
    """A command prefix for a node that has folders of its own at these paths."""
    return site.mounting(*(f"mount -t tmpfs -o mode=700 none {folder}" for folder in folders))


def interrupted_job(site, interruption, after=""):
    site.env["OPCACHE_CXX"] = str(site.write("stalling", STALLING.format(site.folder), executable=True))
    site.write("src/ext.cpp", module(7))
    site.script(f"""
        import signal, threading, time
        {LOAD}
        def late(*_): raise TimeoutError
        def interrupt():
            while not os.path.exists("stalled"): time.sleep(0.05)
            {interruption}
        signal.signal(signal.SIGALRM, late)
        threading.Thread(target=interrupt, daemon=True).start()
        try: load("ext", ["src/ext.cpp"])
        except TimeoutError: {after or "pass"}
    """)


@pytest.mark.xdist_group("slurm")
@pytest.mark.slow
def test_a_job_on_two_slurm_nodes_is_recorded_whole_built_once_and_cleaned_up_after(site, slurm):
    for name in ("both", "only0", "only1"):
        site.write(f"src/{name}.cpp", module(1))
    site.script(f"{LOAD}for name in ('both', 'only' + os.environ['SLURM_PROCID']): load(name, [f'src/{{name}}.cpp'])")
    job = ("srun", "-p", "alike", "-N2", *without(site, site.node), "python", "job.py")
    ran = site.call(*slurm.inside, "opcache", *SAVE, "--", *job, env=slurm.env)
    assert ran.statuses == dict.fromkeys(["both", "only0", "only1"], "built")
    assert (names(site), ran.err.count("built both")) == (["both", "only0", "only1"], 1)
    assert (leftovers(site), list(site.node.glob("scratch/*"))) == ([], [])


@pytest.mark.slow
def test_bare_hosts_report_through_the_recipes_folder_when_they_share_no_folder_store(site):
    if os.geteuid() or not shutil.which("sshd", path=site.env["PATH"]):
        pytest.skip("needs root and sshd")
    site.extension()
    site.record()
    site.opcache("copy", site.store, "builds.zip")
    site.use_store(site.folder / "builds.zip", site.folder / "local/store")
    # As a launcher does, with no quoting.
    forward = "$(env | grep -E '^(OPCACHE|PYTHONPATH|PATH=)')"
    each = f'for host in one two; do ssh $host cd $PWD "&&" env {forward} python job.py || exit; done'
    hosts = (*APART, ROOT / "tests/data/two-hosts", site.folder)
    ran = site.call(*hosts, "opcache", *SAVE, "--", "sh", "-c", each, env={"OPCACHE_NODE_DIR": f"{site.folder}/local"})
    assert (ran.statuses, names(site), leftovers(site)) == ({"ext": "cached"}, ["ext"], [])
    assert {event["host"] for event in site.events()} >= {"one", "two"}


@pytest.mark.slow
def test_a_build_that_went_into_a_nodes_own_copy_of_the_store_is_made_again_for_the_real_one(site):
    site.extension()
    ran = site.opcache(*SAVE, "--", *without(site, site.node, site.store), "python", "job.py")
    assert (ran.statuses, names(site), len(site.archives())) == ({"ext": "built"}, ["ext"], 1)
    assert "may not share the store's folder" in ran.err


def test_a_node_that_cannot_report_fails_the_recording_though_another_can(site):
    site.extension()
    recipe, private = site.write("job.toml", EARLIER), site.folder / "private"
    both = ("sh", "-c", 'python job.py && "$@" python job.py', "sh", *without(site, site.node, private))
    ran = site.opcache(*SAVE, "--shared-dir", private, "--", *both, status=1)
    assert "cannot report to `opcache warm`" in ran.err
    assert (recipe.read_text(), names(site, "job.toml.partial")) == (EARLIER, ["ext"])


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("true", "no process that imported torch or Triton was heard from"),
        ("python -c 'import torch'", "asked for no op, extension or kernel"),
    ],
)
def test_a_recording_that_saw_nothing_keeps_the_recipe_and_fails_with_the_reason(site, command, reason):
    recipe = site.write("job.toml", EARLIER)
    assert reason in site.opcache(*SAVE, "--", "sh", "-c", command, status=1).err
    assert (recipe.read_text(), list(site.folder.glob("job.toml.*"))) == (EARLIER, [])


def test_a_command_that_was_not_heard_from_is_not_said_to_need_nothing(site):
    ran = site.opcache("warm", "--", "true")
    assert (ran.out, "the recording saw nothing" in ran.err) == ("", True)


def test_a_recipe_that_shrinks_says_so_and_leaves_the_earlier_one(site):
    site.extension()
    site.write("job.toml", EARLIER)
    assert "did not ask for: cpu_adam" in site.record("--save-recipe", "job.toml").err
    assert (names(site), (site.folder / "job.toml.old").read_text()) == (["ext"], EARLIER)


@pytest.mark.slow
@pytest.mark.parametrize(
    "interruption",
    ["os._exit(0)", "signal.pthread_kill(threading.main_thread().ident, signal.SIGALRM)", "os.kill(os.getpid(), 9)"],
    ids=["exit", "alarm", "kill"],
)
def test_a_build_that_the_job_interrupts_is_finished(site, interruption):
    interrupted_job(site, interruption)
    ran = site.opcache(*SAVE, "--", "sh", "-c", "python job.py; true")
    assert (ran.statuses, names(site), len(site.archives())) == ({"ext": "built"}, ["ext"], 1)
    assert "finishing ext" in ran.err


def test_an_interrupted_build_whose_source_has_changed_fails_and_does_not_shrink_the_recipe(site):
    alarm = "signal.pthread_kill(threading.main_thread().ident, signal.SIGALRM)"
    interrupted_job(site, alarm, after="open('src/ext.cpp', 'a').write('// changed')")
    recipe = site.write("job.toml", EARLIER)
    ran = site.record("--save-recipe", "job.toml", status=1)
    assert (ran.statuses, site.archives(), recipe.read_text()) == ({"ext": "failed"}, [], EARLIER)
    assert "the job stopped before it was built, and this machine cannot finish it" in ran.err


def test_a_recording_that_is_ended_keeps_the_recipe_and_what_it_has_seen(site):
    interrupted_job(site, "pass")
    recipe = site.write("job.toml", EARLIER)
    with site.start("opcache", *SAVE, "--", "python", "job.py") as warming:
        eventually((site.folder / "stalled").exists)
        warming.terminate()
        assert warming.wait() == -signal.SIGTERM
    assert (recipe.read_text(), names(site, "job.toml.partial"), leftovers(site)) == (EARLIER, ["ext"], [])


@pytest.mark.slow
def test_the_recipe_is_the_same_whichever_rank_comes_first(site):
    for path in ("a/ext.cpp", "b/ext.cpp", "a/other.cpp"):
        site.write(path, module(1))
    site.script(f"""
        {LOAD}
        def first():
            load("ext", ["a/ext.cpp"])
            load_inline("inline", {module(2)!r}, extra_cflags=["-Iinclude"], no_implicit_headers=True)
        def second():
            load("other", ["a/other.cpp"])
            load("ext", ["b/ext.cpp"])
        for rank in [first, second][:: int(os.environ["ORDER"])]:
            if os.fork() == 0:
                rank(), os._exit(0)
            assert os.wait()[1] == 0
    """)
    recipes = []
    for order in ("1", "-1"):
        site.record("--save-recipe", "job.toml", env={"ORDER": order})
        recipes.append((site.folder / "job.toml").read_bytes())
    assert (recipes[0], names(site)) == (recipes[1], ["ext", "inline", "other"])
    assert set(site.opcache("check", "--recipe", "job.toml", "--json").statuses.values()) == {"hit"}


def test_a_recipe_that_cannot_be_written_at_the_end_is_kept_elsewhere(site):
    site.extension()
    ran = site.opcache(*SAVE, "--", "sh", "-c", "python job.py && mkdir job.toml", status=1)
    (spare,) = site.node.glob("recipe-*/job.toml")
    assert (f"It is in {spare}" in ran.err, names(site, spare)) == (True, ["ext"])


def test_a_shared_folder_that_stops_answering_holds_up_neither_the_job_nor_warm(site):
    if os.geteuid() or not os.path.exists("/dev/fuse"):
        pytest.skip("needs root and /dev/fuse")
    site.extension()
    # The job's first step puts a FUSE mount that never answers over the folder, in the test's own namespace.
    dying = """
        import ctypes, subprocess
        dead = os.open("/dev/fuse", os.O_RDWR)
        subprocess.Popen(["sleep", "600"], pass_fds=[dead], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        options = f"fd={dead},rootmode=40000,user_id=0,group_id=0".encode()
        assert ctypes.CDLL(None).mount(b"dead", b"shared", b"fuse", 0, options) == 0
        os.execvp(sys.argv[1], sys.argv[1:])
    """
    job = ("python", site.script(dying, "dying.py"), *without(site, site.node), "python", "job.py")
    recipe, env = site.write("job.toml", EARLIER), {"OPCACHE_STORE_TIMEOUT": "2"}
    ran = site.call(
        *APART, "timeout", "-k1", "200", "opcache", *SAVE, "--shared-dir=shared", "--", *job, env=env, status=1
    )
    assert "cannot report to `opcache warm`" in ran.err
    assert "reports may be lost: cannot read" in ran.err
    assert recipe.read_text() == EARLIER


def test_a_closed_stream_changes_neither_the_status_nor_the_json(site):
    site.call("sh", "-c", "opcache warm -- true >&-")
    assert site.call("sh", "-c", "opcache warm --json -- echo noise 2>&-").json["exit_status"] == 0


def test_a_full_node_folder_does_not_stop_a_recording(site):
    full = site.mounting(f"mount -t tmpfs -o size=4k,mode=700 none {site.node}", f"echo > {site.node}/filler")
    ran = site.call(*full, "opcache", "warm", "--json", "--", "true", env={"TMPDIR": str(site.folder)})
    assert ran.json["exit_status"] == 0
