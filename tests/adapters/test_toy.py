"""An adapter that lives only in the tests works with every command. `test_conformance.py` covers it too."""

import shutil

import pytest
from harness import ROOT, tool


@pytest.fixture
def site(site):
    shutil.copytree(ROOT / "tests/data/toy", site.folder / "toy")
    site.before_on("PYTHONPATH", site.folder / "toy")
    site.script("import toylib; result(toylib.load())")
    return site


def edit_toylib(site, old, new):
    library = site.folder / "toy/toylib.py"
    assert old in library.read_text()
    library.write_text(library.read_text().replace(old, new))


def test_it_is_warmed_by_name_and_its_nested_outputs_hit_on_a_bare_node(site, bare):
    assert site.opcache("check", "toy", "--json", status=3).statuses == {"toy": "miss"}
    assert site.miss().fill_command.startswith("opcache warm toy --store")
    assert site.opcache("warm", "toy", "--json").statuses == {"toy": "built"}
    site.new_node()
    ran = site.run(under=bare)
    assert ran.result == site.call("python", "job.py").result == [101, "1\n"]
    assert "1 loaded from the cache (toy), 0 compiled" in ran.err
    shutil.rmtree(site.store)
    assert site.run(under=bare).result == [101, "1\n"]


def test_a_job_builds_it_under_missing_and_its_cache_variable_is_redirected(site):
    site.script("import toylib; result([toylib.load(value=5), os.environ['TOY_CACHE_DIR']])")
    loaded, folder = site.run("missing").result
    assert loaded == [105, "5\n"]
    assert folder.startswith(f"{site.node}/")
    assert [event["event"] for event in site.events()] == ["build"]


def test_it_is_listed_copied_and_collected(site):
    site.script("import toylib; result([toylib.load(value=2), toylib.load(value=3)])")
    site.record()
    site.script("import toylib; result(toylib.load(value=2))")
    site.record("--save-recipe", "job.toml")
    assert site.opcache("ls").out.count("toylib 1.0") == 2
    site.opcache("copy", site.store, "carry.zip", "--recipe", "job.toml")
    site.opcache("copy", "carry.zip", "elsewhere")
    site.new_node()
    assert site.run(env={"OPCACHE_STORE": "elsewhere"}).result == [102, "2\n"]
    assert len(list(site.folder.glob("elsewhere/**/*.zip"))) == 1

    site.opcache("gc", "--older-than", "0", "--keep", "job.toml")
    assert [manifest["fields"]["value"] for manifest in site.manifests("toy")] == ["2"]
    site.opcache("gc", "--older-than", "0")
    assert not site.archives()
    assert not list(site.node.rglob("toy.so"))


def test_doctor_names_it_and_tries_a_c_compiler_for_it(site):
    found = site.opcache("doctor", "toy", "--json", "--timeout", "60").json
    assert {"name": "Toy", "text": "1.0"} in found["facts"]
    assert (found["can_build"], found["lacking"]) == (True, ["toy"])


def test_the_release_verifies_and_copies_nested_outputs_whole(site):
    site.opcache("warm", "toy")
    release = {"PYTHONPATH": str(tool("opcache-71ab61f"))}
    assert "1 of 1 build verified" in site.call("python", "-m", "opcache", "verify", "--remove", env=release).out
    site.call("python", "-m", "opcache", "copy", site.store, "copied", env=release)
    site.new_node()
    assert site.run(env={"OPCACHE_STORE": "copied"}).result == [101, "1\n"]


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ('"share/doc/value.txt"]', '"../value.txt"]', "its output ../value.txt lies outside its build folder"),
        ("echo {int(value)} >", "ln -s {source}", "its output share/doc/value.txt lies outside its build folder"),
        ('"share/doc/value.txt"]', '"share/../value.txt"]', "cannot all lie in one folder"),
        ('"share/doc/value.txt"]', '"manifest.json"]', "cannot all lie in one folder"),
    ],
)
def test_an_output_outside_the_builds_own_folder_is_not_published(site, old, new, error):
    edit_toylib(site, old, new)
    assert error in site.opcache("warm", "toy", status=1).err
    assert not site.archives()


def test_a_spec_may_hold_the_jobs_own_kind_of_string(site):
    site.script("""
        import toy_adapter, toylib
        from opcache.loader.cache import current_cache
        class Text(str): pass
        result(current_cache({}).require(toy_adapter.request_for({**toy_adapter.DEFAULT, "value": Text("7")})).main)
    """)
    assert site.run("missing").result == "lib/toy.so"
