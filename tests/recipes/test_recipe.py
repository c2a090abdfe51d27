"""Recipes of ops and extensions, and the file itself."""

import shutil

import pytest
from harness import module

from opcache.model.errors import UsageError
from opcache.recipes.recipe import Recipe, read_recipe, write_recipe


@pytest.mark.slow
def test_ops_and_extensions_are_rebuilt_after_the_project_and_the_environment_moved(site, bare):
    site.light_deepspeed()
    site.write("project/include/value.h", "#define FROM_HEADER 5")
    site.write("project/ext.cpp", module("FROM_HEADER", "#include <value.h>"))
    job = f"""
        from deepspeed.ops.op_builder import CPUAdamBuilder
        from torch.utils.cpp_extension import load, load_inline
        here = os.path.dirname(os.path.abspath(__file__))
        own = load("ext", [here + "/ext.cpp"], extra_cflags=[f"-I'{{here}}/include'"])
        inline = load_inline("inline", {module(6)!r}, no_implicit_headers=True)
        result([CPUAdamBuilder().load().value(), own.value(), inline.value()])
    """
    site.script(job, "project/job.py")
    site.opcache("warm", "--save-recipe", "project/job.toml", "--", "python", "project/job.py")
    assert str(site.folder) not in (site.folder / "project/job.toml").read_text()

    shutil.rmtree(site.store)
    project = (site.folder / "project").rename(site.folder / "moved project")
    site.new_node()
    ran = site.opcache("warm", "--recipe", project / "job.toml", "--cpu", "x86-64-v2", "--json")
    assert ran.statuses == {"cpu_adam": "built", "ext": "built", "inline": "built"}
    assert site.run(script=project / "job.py", under=bare).result == [1, 5, 6]
    (project / "ext.cpp").unlink()
    assert "ext.cpp cannot be read: No such" in site.opcache("warm", "--recipe", project / "job.toml", status=1).err


def test_saving_never_replaces_another_file_or_a_whole_recipe_with_a_failed_jobs(site):
    site.write("pyproject.toml", "[project]")
    assert "is not replaced" in site.opcache("warm", "--save-recipe", "pyproject.toml", "--", "true", status=2).err
    assert "cannot write the recipe" in site.opcache("warm", "--save-recipe", "no/job.toml", "--", "true", status=2).err
    recipe = site.write("job.toml", 'ops = ["cpu_adam"]')
    assert "job.toml.partial" in site.opcache("warm", "--save-recipe", "job.toml", "--", "false", status=1).err
    assert recipe.read_text() == 'ops = ["cpu_adam"]'


def test_any_text_survives_and_paths_follow_the_file_and_the_packages(tmp_path, monkeypatch):
    for name in ("a", "b"):
        (tmp_path / name / "site-packages/library").mkdir(parents=True)

    def entry(root):
        return {
            "name": "ext",
            "sources": [f"{root}/one.cpp", f"{root}/site-packages/library/two.cpp", f"{tmp_path}/ab/three.cpp"],
            "extra_cflags": [f"-I{root}", f"-DROOT={tmp_path}/a", "-DTEXT=${here}", "$${"],
            "generated": {"main.cpp": 'é """ \\ ${here}\r\n\x1b'},
        }

    monkeypatch.syspath_prepend(tmp_path / "a/site-packages")
    write_recipe(Recipe.of([("extension", entry(tmp_path / "a"))] * 2), str(tmp_path / "a/job.toml"))
    shutil.move(tmp_path / "a/job.toml", tmp_path / "b")
    monkeypatch.syspath_prepend(tmp_path / "b/site-packages")
    assert read_recipe(str(tmp_path / "b/job.toml")).tables == Recipe.of([("extension", entry(tmp_path / "b"))]).tables


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        ("ops = [", "not valid TOML"),
        ("format = 2", "has format 2"),
        ('op = ["cpu_adam"]', "no key 'op'. Did you mean ops"),
        ('ops = "cpu_adam"', "ops must be a list of strings"),
        ("[kernel]", r"under a line \[\[kernel\]\]"),
        ('[[extension]]\nname = "x"', "extension 1 lacks sources"),
        ('[[extension]]\nname = "x"\nsources = [1]', "sources must be a list of strings"),
        ('[[extension]]\nname = "x"\nsource = []', "Did you mean sources"),
        ('[[kernel]]\nname = "x"', "kernel 1 lacks its triton"),
        ('[[kernel]]\nname = "x"\narguments = "{"', "arguments is not valid JSON"),
    ],
)
def test_a_bad_recipe_is_refused_with_its_fault(site, text, message):
    with pytest.raises(UsageError, match=message):
        read_recipe(str(site.write("job.toml", text)))
