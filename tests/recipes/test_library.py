"""Recipes that come with opcache, and those that people write."""

import pytest
from harness import module

from opcache.model.errors import UsageError
from opcache.recipes.library import shipped, with_included

ON_THE_CPU = {
    "default": {"cpu_adam", "fused_adam", "deepspeed_shm_comm"},
    "zero3": {"fused_adam", "deepspeed_shm_comm"},
    "ZeRO3_offload": {"cpu_adam", "deepspeed_shm_comm"},
    "nvme-offload": {"cpu_adam", "deepspeed_shm_comm", "async_io", "pin_memory"},
}


def planned(site, *words):
    requests = site.opcache("warm", "--dry-run", "--json", *words).json["requests"]
    return {request["name"]: [target["cpu"] for target in request["targets"]] for request in requests}


def test_they_are_listed(site):
    listed = {recipe["name"]: recipe for recipe in site.opcache("recipes", "--json").json["recipes"]}
    assert listed.keys() == shipped().keys() >= {"default", "zero2", "zero2-offload", "zeropp", "inference", "lora-awq"}
    assert listed["zeropp"]["ops"] == ["quantizer", "fused_adam"]
    assert listed["inference"]["description"] in site.opcache("recipes").out


@pytest.mark.parametrize("name", ON_THE_CPU)
def test_each_asks_for_its_ops(site, name):
    assert planned(site, "--recipe", name).keys() == ON_THE_CPU[name]


@pytest.mark.cuda
def test_every_op_of_every_one_exists_for_a_gpu(site):
    recipes = [word for name in shipped() for word in ("--recipe", name)]
    wanted = {"cpu_adam", "fused_adam", "async_io", "quantizer", "transformer_inference", "cuda_utils"}
    assert planned(site, "--gpu", "8.0", *recipes).keys() >= wanted


def test_targets_come_from_the_flag_then_the_including_recipe_then_the_recipes_own(site):
    site.write("parts/own.toml", 'cpu = "x86-64-v2"\nops = ["cpu_lion"]')
    site.write("plain.toml", 'include = ["parts/own.toml", "zero2-offload"]')
    site.write("named.toml", 'cpu = ["x86-64"]\ngpu = ["none"]\ninclude = ["plain.toml"]')
    plain = planned(site, "--recipe", "plain.toml")
    assert (plain["cpu_lion"], plain["cpu_adam"][-1]) == (["x86-64-v2"], "x86-64-v4")
    assert planned(site, "--recipe", "named.toml", "--recipe", "parts/own.toml")["cpu_lion"] == ["x86-64", "x86-64-v2"]
    assert planned(site, "--recipe", "named.toml", "--cpu", "x86-64-v3")["cpu_lion"] == ["x86-64-v3"]


def test_an_extension_that_a_user_has_written_down_is_what_their_job_loads(site, bare):
    site.write("project/include/value.h", "#define FROM_HEADER 5")
    site.write("project/ext.cpp", module("FROM_HEADER + MORE", "#include <value.h>"))
    arguments = {"sources": ["project/ext.cpp"], "extra_include_paths": ["project/include"]}
    site.loader_script(**arguments, extra_cflags=["-O3", "-DMORE=1 -g"])
    recipe = """
        cpu = "x86-64-v2"
        [[extension]]
        name = "ext"
        sources = ["ext.cpp"]
        extra_include_paths = ["include"]
        extra_cflags = ["-O3", "-DMORE=1", "-g"]
    """
    site.write("project/job.toml", recipe)
    missed = site.opcache("check", "--recipe", "project/job.toml", status=3)
    site.fill(missed)
    assert site.run(under=bare).result == 6


def test_saving_over_a_recipe_keeps_what_its_user_added(site):
    site.write("job.toml", 'description = "mine"\ngpu = 9.0\ninclude = ["zero2"]\nops = ["cpu_lion"]')
    site.extension()
    site.record("--save-recipe", "job.toml")
    recipe = with_included(str(site.folder / "job.toml"))[0]
    assert (recipe.description, recipe.gpu, recipe.include, recipe.ops) == ("mine", ["9.0"], ["zero2"], [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('include = ["job.toml"]', "job.toml includes itself"),
        ('include = ["zero3-ofload"]', "job.toml: include: .* Did you mean zero3-offload"),
        ('include = ["absent.toml"]', "include: cannot read .*absent.toml"),
        ('include = ["ds.json"]', "write `--config ds.json`"),
        (f"include = {['zero2'] * 300}", "includes more than 200"),
        ('includes = ["zero2"]', "Did you mean include"),
        ('gpus = ["9.0"]', "Did you mean gpu"),
        ('[[extension]]\nname = "x"\nsources = ["x"]\ngpu = ["9.0"]', "Move gpu above the first table"),
    ],
)
def test_a_bad_one_is_refused_with_its_fault(site, text, message):
    with pytest.raises(UsageError, match=message):
        with_included(str(site.write("job.toml", text)))


def test_what_a_recipe_cannot_have_here_is_said_with_its_file(site):
    def said(text, status):
        site.write("job.toml", text)
        return site.opcache("check", "--recipe", "job.toml", status=status).err

    assert "warning: quantizer is left out, since DeepSpeed's CPU accelerator" in said('ops = ["quantizer"]', 0)
    assert "job.toml: this DeepSpeed has no op named 'cpu_adma'" in said('ops = ["cpu_adma"]', 2)
    assert "the gpu of job.toml names 9.0" in said('ops = ["cpu_adam"]\ngpu = ["9.0"]', 2)


def test_a_teachers_config_counts_too(site):
    nvme = "{zero_optimization: {stage: 3, offload_param: {device: nvme}}}"
    site.write("gkd.yaml", f"deepspeed: {{fp16: {{enabled: true}}}}\nteacher_deepspeed: {nvme}")
    assert "async_io" in planned(site, "--config", "gkd.yaml")
