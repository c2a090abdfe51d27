"""Generated projects that run their own compiler, under opcache and without: the result is equal, or it is a miss."""

import json
import random
import shlex

import pytest
from projects import Written, changed, draw

CHANGES = 8  # to each project, one at a time
DRIVERS = ("one command", "ninja", "make", "two commands")
SEEDS = [pytest.param(seed, marks=[] if seed < len(DRIVERS) else [pytest.mark.slow]) for seed in range(60)]
JOB = """
    import ctypes, subprocess
    for command in json.loads(sys.argv[1]):
        if subprocess.run(command, shell=True, cwd="project/build").returncode:
            sys.exit(result(None))
    try:
        report = ctypes.CDLL(os.path.abspath("project/build/generated.so")).report
    except OSError:
        sys.exit(result(None))
    report.restype = ctypes.c_char_p
    result(report().decode())
"""


def commands_of(written, driver):
    """Write what the driver reads, and return the shell commands that build the project."""
    flags = " ".join([*written.in_cxx, "-fPIC", *(f"-I../{path}" for path in written.paths), *written.cflags])
    link, sources = " ".join(written.ldflags), [str(written.root / source) for source in written.sources]
    objects = {f"{number}.o": source for number, source in enumerate(sources)}
    steps = {name: (source, f"c++ {flags} -c {source} -o {name}") for name, source in objects.items()}
    steps["generated.so"] = (shlex.join(objects), f"c++ -shared {shlex.join(objects)} {link} -o generated.so")
    if driver == "ninja":
        edges = "".join(f"build {name}: run {read}\n  line = {line}\n" for name, (read, line) in steps.items())
        (written.root / "build/build.ninja").write_text(f"rule run\n  command = $line\n{edges}")
        return ["ninja"]
    if driver == "make":
        rules = "".join(f"{name}: {read}\n\t{line}\n" for name, (read, line) in steps.items())
        (written.root / "build/Makefile").write_text(rules)
        return ["make generated.so"]
    whole = f"c++ -shared {flags} {shlex.join(sources)} {link} -o generated.so"
    return [line.replace("$$", "$") for line in ([whole] if driver == "one command" else dict(steps.values()).values())]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_project_with_one_thing_changed_gives_stocks_result_or_a_miss(site, seed):
    site.script(JOB)

    def run(project, mode):
        written = Written(project, site.folder / "project")
        commands = json.dumps(commands_of(written, DRIVERS[seed % len(DRIVERS)]))
        loader = ["opcache", "run", "--compile", mode, "--"] if mode else []
        site.log.unlink(missing_ok=True)
        ran = site.call(*loader, "python", "job.py", commands, env=written.variables)
        assert "Traceback" not in ran.err, ran.err
        return ran.result, ran.err if any(event["event"] == "miss" for event in site.events()) else None

    chance = random.Random(seed)
    project = draw(chance)
    stock = run(project, None)
    assert run(project, "kernels") == stock
    if stock[0] and project["assembler"] != "macro":
        assert run(project, "never") == stock
    for _ in range(CHANGES):
        what, other = changed(chance, project)
        value, miss = run(other, "never")
        assert miss or value == run(other, None)[0], f"{what}: {project[what]} -> {other[what]}"
