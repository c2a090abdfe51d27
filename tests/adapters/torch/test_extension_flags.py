"""Flags, strings and variables that resemble something else to the key."""

import pytest

from opcache.adapters.torch.request import request_for, spec_of
from opcache.model.errors import Uncacheable
from opcache.model.target import Target


def spec(site, text="", **arguments):
    usual = dict.fromkeys(["extra_cflags", "extra_cuda_cflags", "extra_ldflags", "extra_include_paths", "with_cuda"])
    usual.update(name="ext", sources=[str(site.write("main.cu", text))], is_standalone=False)
    return spec_of({**usual, "build_directory": str(site.folder), **arguments})


def test_brackets_in_a_value_are_left_to_the_shell_only_if_they_match_a_file(site):
    flags = ["-gencode", "arch=compute_80,code=[sm_80,compute_80]"]
    assert spec(site, extra_cuda_cflags=flags)["extra_cuda_cflags"] == flags
    site.write("n=1/a1.o", "")
    with pytest.raises(Uncacheable):
        spec(site, extra_ldflags=["n=1/a[12].o"])


def test_a_string_that_only_spells_a_directive_reads_no_file(site):
    assert list(request_for(spec(site, 'bool b = word == ".include";'), None).paths) == ["main.cu"]
    with pytest.raises(Uncacheable):
        request_for(spec(site, 'asm(".include" NAME);'), None)


@pytest.mark.parametrize("header", ["nccl.h", "cudnn_version.h"])
def test_a_library_that_was_copied_into_a_toolkit_is_in_the_key(site, header):
    folder = site.folder / "cuda/targets/x86_64-linux/include"
    for name in ("cuda_runtime.h", "cuda_runtime_api.h", "driver_types.h", header):
        site.write(str(folder / name), "")
    text = f"#include <cuda_runtime.h>\n#include <{header}>"
    assert list(request_for(spec(site, text, extra_include_paths=[folder]), None).paths) == ["main.cu", header]


def test_a_recipe_that_records_no_list_of_gpus_takes_the_one_in_the_environment(site, monkeypatch):
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    recorded = spec(site)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0;8.6;9.0+PTX")
    warmed, asked = request_for(recorded, None), request_for(spec(site), None)
    assert (warmed.key, warmed.gpu_list) == (asked.key, asked.gpu_list)
    assert Target(gpu="8.9").within(warmed.gpu_list).gpu == "8.6"
    assert request_for({**recorded, "specific_gpus": ["7.5"]}, None).gpu_list == ["7.5"]
