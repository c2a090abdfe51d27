import os
import subprocess
import sys
import time

import archspec.cpu
import pytest
from elftools.elf.elffile import ELFFile
from harness import eventually, has_ended

from opcache.host import cpu, folder, gpu, memo, process
from opcache.host.capacity import compiler_slots
from opcache.host.elf import defined_versions


def test_the_cpu_level_is_the_one_that_archspec_finds():
    assert cpu.levels()[-1].replace("-", "_") == archspec.cpu.host().generic.name


def test_symbol_versions_are_those_that_pyelftools_reads():
    path = subprocess.check_output(["g++", "-print-file-name=libstdc++.so.6"], text=True).strip()
    with open(path, "rb") as file:
        section = next(ELFFile(file).iter_sections("SHT_GNU_verdef"))
        assert defined_versions(path) == {next(names).name for _, names in section.iter_versions()}
    assert defined_versions(__file__) is None


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ["8.0", "9.0"]),
        ({"CUDA_VISIBLE_DEVICES": "GPU-1"}, ["9.0"]),
        ({"CUDA_VISIBLE_DEVICES": "0,2", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, ["8.0"]),
        ({"CUDA_VISIBLE_DEVICES": "0"}, ["8.0", "9.0"]),  # CUDA's first need not be NVML's
        ({"CUDA_VISIBLE_DEVICES": "MIG-abc"}, ["8.0", "9.0"]),
    ],
)
def test_all_gpus_count_unless_it_is_certain_which_are_visible(site, variables, expected):
    site.script("from opcache.host import gpu; result(gpu.visible(amd=False))")
    assert site.call("python", "job.py", env={**site.with_gpus("8.0", "9.0", "8.0"), **variables}).result == expected


def test_amd_gpus_are_read_from_the_kernels_topology(site, monkeypatch):
    for index, version in enumerate([0, 90010, 90402, 110000]):
        site.write(f"nodes/{index}/properties", f"simd_count 1\ngfx_target_version {version}\n")
    monkeypatch.setattr(gpu, "KFD_NODES", str(site.folder / "nodes"))
    assert gpu.visible(amd=True) == ("gfx1100", "gfx90a", "gfx942")


def test_a_remembered_digest_is_dropped_by_an_edit_that_keeps_size_and_mtime(tmp_path, monkeypatch):
    file, reads = tmp_path / "file", []

    def content():
        with memo.FileMemo(str(tmp_path), "test") as facts:
            return facts.fact(str(file), lambda _: reads.append(1) or file.read_text())

    file.write_text("old")
    assert (content(), content(), len(reads)) == ("old", "old", 2)  # too young to trust
    monkeypatch.setattr(memo, "_SETTLING_NS", 0)
    assert (content(), content(), len(reads)) == ("old", "old", 3)
    before = file.stat()
    time.sleep(0.02)
    file.write_text("new")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert content() == "new"


def test_a_fact_about_a_tree_is_remembered_until_any_of_it_changes(site, monkeypatch):
    file, reads = site.write("tree/a", "old"), []

    def read(path_of):
        reads.append(1)
        return {name: memo.read_bytes(path_of(name)).decode() for name in os.listdir(path_of("."))}

    def content():
        return memo.tree_fact(str(site.node), "test", str(file.parent), read), len(reads)

    assert [content(), content()] == [({"a": "old"}, 1), ({"a": "old"}, 2)]  # too young to trust
    monkeypatch.setattr(memo, "_SETTLING_NS", 0)
    assert [content(), content()] == [({"a": "old"}, 3)] * 2
    before = file.stat()
    time.sleep(0.02)
    file.write_text("new")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert content() == ({"a": "new"}, 4)
    site.write("tree/b", "")
    assert content() == ({"a": "new", "b": ""}, 5)
    file.unlink()
    assert content() == ({"b": ""}, 6)
    for damage in ("", "1", "[1, 2, 3]", "[[1], 2, 3]"):
        next(site.node.glob("memo/*")).write_text(damage)
        assert content()[0] == {"b": ""}


@pytest.mark.parametrize("damage", ["", "[", "[1]", '{"PATH": 1}', '{"PATH": []}'])
def test_a_damaged_memo_is_worked_out_again(tmp_path, monkeypatch, damage):
    monkeypatch.setattr(memo, "_SETTLING_NS", 0)
    with memo.FileMemo(str(tmp_path), "test") as facts:
        facts.fact(__file__, len)
    next(tmp_path.glob("memo/*")).write_text(damage.replace("PATH", __file__))
    assert memo.FileMemo(str(tmp_path), "test").fact(__file__, len) == len(__file__)


def test_a_node_folder_that_others_can_write_is_passed_over(tmp_path, monkeypatch):
    shared, warnings = tmp_path / "shared", []
    shared.mkdir()
    shared.chmod(0o777)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    found = folder.find_node_folder(str(shared), warnings.append)
    assert found == f"{tmp_path}/opcache-{os.geteuid()}"
    assert os.stat(found).st_mode & 0o777 == 0o700
    assert "other users can write" in warnings[0]


@pytest.mark.parametrize(
    ("files", "slots"),
    [
        ({}, 64),
        ({"job/cpu.max": "350000 100000", "job/task/cpu.max": "max 100000"}, 4),
        ({"job/memory.max": str(8 * 2**30)}, 3),
        ({"job/task/memory.max": str(2**29)}, 1),
        ({"cpu/job/cpu.cfs_quota_us": "200000", "cpu/job/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/job/cpu.cfs_quota_us": "-1", "memory/job/memory.limit_in_bytes": str(16 * 2**30)}, 6),
    ],
)
def test_the_pool_is_sized_by_the_cgroups_cpus_and_memory(site, monkeypatch, files, slots):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    site.write("proc/self/cgroup", "0::/job/task\n4:memory:/job\n2:cpu,cpuacct:/job\n")
    site.write("proc/meminfo", f"MemAvailable: {2**30} kB\n")
    for name, text in files.items():
        site.write(f"sys/fs/cgroup/{name}", text)
    assert compiler_slots(site.folder) == slots


def test_children_end_when_their_parent_is_killed(site):
    site.script("""
        from opcache.host import process
        process.run(["sh", "-c", "sleep 600 & echo $! > pid; wait"], dict(os.environ), 600, ".")
    """)
    with site.start(sys.executable, "job.py") as parent:
        pid = int(eventually(lambda: (site.folder / "pid").exists() and (site.folder / "pid").read_text()))
        parent.kill()
    assert eventually(lambda: has_ended(pid))


def test_a_tool_sees_no_credential_and_no_stray_flag(monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hush")
    monkeypatch.setenv("LD_RUN_PATH", "/hush")
    finished = process.run(["env"], process.clean_environment(), 30)
    assert finished.ok
    assert "hush" not in finished.output
