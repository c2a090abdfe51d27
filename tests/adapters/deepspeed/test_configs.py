"""The forms in which users have their configs."""

import base64
import json
import random
import sys

import pytest

from opcache.adapters.deepspeed.configs import read_config
from opcache.model.errors import UsageError

OFFLOAD = json.dumps({"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}, "note": "???>>>"})
LLAMA_FACTORY = """\
### model, año 配置
model_name_or_path: Qwen/Qwen2-0.5B
finetuning_type: full
deepspeed: examples/ds.json  # choices: [ds_z0_config.json, ds_z2_config.json]
bf16: true
"""
ACCELERATE = "compute_environment: LOCAL_MACHINE\ndistributed_type: DEEPSPEED\ndeepspeed_config:\n"


@pytest.fixture(autouse=True)
def project(site, monkeypatch):
    site.write("examples/ds.json", OFFLOAD)
    monkeypatch.chdir(site.folder)
    monkeypatch.setitem(sys.modules, "swift", None)


def ops(given):
    found = read_config(str(given)).ops
    return found if found is None else [op for op, _ in found]


@pytest.mark.parametrize(
    "given",
    [
        OFFLOAD,
        f"  // inline hjson\n{OFFLOAD}",
        base64.urlsafe_b64encode(OFFLOAD.encode()).decode(),
        base64.b64encode(OFFLOAD.encode()).decode().rstrip("="),
        base64.encodebytes(OFFLOAD.encode()).decode(),
    ],
)
def test_a_config_can_be_inline_or_base64_and_is_not_quoted(given):
    assert ops(given) == ["cpu_adam"]
    assert read_config(given).label in ("the inline config", "the base64 config")


@pytest.mark.parametrize("name", ["config.yaml", "config"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{ACCELERATE}  zero_stage: 3\n  offload_optimizer_device: cpu\n  offload_param_device: none", ["cpu_adam"]),
        (f"{ACCELERATE}  zero_stage: 3\n  offload_optimizer_device: none\n  offload_param_device: nvme", ["async_io"]),
        (f"{ACCELERATE}  zero_stage: 2", []),
        (f"{ACCELERATE}  deepspeed_config_file: examples/ds.json", ["cpu_adam"]),
        ("distributed_type: MULTI_GPU\ndeepspeed_config: {}", None),
        ("compute_environment: LOCAL_MACHINE\ndistributed_type: NO", None),
        (LLAMA_FACTORY, ["cpu_adam"]),
        (LLAMA_FACTORY + "optim: adagrad", ["cpu_adagrad"]),
        ("model: x\ndist_config:\n  name: deepspeed\n  config_file: examples/ds.json", ["cpu_adam"]),
        ("base_model: x\noptimizer: adamw_bnb_8bit\nbf16: auto\ndeepspeed:", None),
        (f"base_model: x\noptimizer: paged_lion_32bit\ndeepspeed: {OFFLOAD}", ["cpu_lion"]),
        ("base_model: x\ndeepcompile: true\ndeepspeed:\n  optimizer:\n    type: AdamW", ["fused_adam", "dc"]),
        (f"model: x\ndeepspeed: '{OFFLOAD}'", ["cpu_adam"]),
        ("model: x\ndataset: [y]\nbf16: true", None),
        (
            "a: &base {deepspeed: examples/ds.json}\n<<: *base\nb: !ENV [X]\nc: !!python/tuple [1]\nd: 2026-13-45",
            ["cpu_adam"],
        ),
        ("zero_optimization:\n  offload_optimizer:\n    device: cpu", ["cpu_adam"]),
    ],
)
def test_a_trainers_yaml_leads_to_its_ops(site, name, text, expected):
    assert ops(site.write(name, text)) == expected


def test_json_of_accelerate_hjson_with_no_braces_and_a_file_of_base64_are_read(site):
    accelerate = {"distributed_type": "DEEPSPEED", "deepspeed_config": {"offload_optimizer_device": "cpu"}}
    assert ops(site.write("default_config.json", json.dumps(accelerate))) == ["cpu_adam"]
    assert ops(site.write("plain", "// ZeRO\nzero_optimization: {\n stage: 2\n cpu_offload: true\n}")) == ["cpu_adam"]
    assert ops(site.write("secret", base64.encodebytes(OFFLOAD.encode()).decode())) == ["cpu_adam"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "gbk", "cp1252", "shift_jis"])
@pytest.mark.parametrize(("name", "text"), [("a.yaml", LLAMA_FACTORY), ("a.json", f"// año 配置 …\n{OFFLOAD}")])
def test_encodings_and_line_ends_change_nothing(site, encoding, name, text):
    (site.folder / name).write_bytes(text.replace("\n", "\r\n").encode(encoding, "replace"))
    assert ops(name) == ["cpu_adam"]


def test_a_path_is_taken_from_the_working_folder_first_and_then_from_above_the_yaml(site, monkeypatch):
    config = site.write("examples/full/sft.yaml", LLAMA_FACTORY)
    site.write("examples/full/examples/ds.json", '{"optimizer": {"type": "Lamb"}}')
    assert ops(config) == ["cpu_adam"]
    monkeypatch.chdir("/")
    assert ops(config) == ["fused_lamb"]


@pytest.mark.parametrize("folder", ["config", "llm/ds_config"])
def test_a_preset_is_read_from_the_installed_ms_swift(site, monkeypatch, folder):
    with pytest.raises(UsageError, match="ms-swift is not installed"):
        ops("zero2_offload")
    site.write("packages/swift/__init__.py", "raise SystemExit('it is not to be imported')")
    site.write(f"packages/swift/{folder}/zero2_offload.json", OFFLOAD)
    (site.folder / "zero2_offload").mkdir()  # where the job's output went
    monkeypatch.delitem(sys.modules, "swift")
    monkeypatch.syspath_prepend(site.folder / "packages")
    assert ops("zero2_offload") == ops(site.write("run.yaml", "model: x\ndeepspeed: zero2_offload")) == ["cpu_adam"]
    with pytest.raises(UsageError, match=r"Did you mean zero2[_-]offload"):
        ops("zero2_ofload")


BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not a training config"),
        ("services:\n  web:\n    image: nginx", "is not a training config"),
        ("just some words", "is not a training config"),
        ("model: x\ndeepspeed: a\n  bf16: true", "a.yaml, line 3: not valid YAML"),
        ("model: x\n\tdeepspeed: a", "line 2: not valid YAML"),
        ("model: 'x\ndeepspeed: a\n", "line 2: .* from line 1"),
        ("a: 1\n---\nb: 2", "line 2: not valid YAML"),
        ("deepspeed: true", "deepspeed is True, and must be a DeepSpeed config or name one"),
        ("deepspeed: configs/typo.json", "a.yaml: deepspeed: cannot read configs/typo.json: no such file"),
        ("deepspeed: a.yaml", "is not a DeepSpeed config"),
        ("deepspeed: https://user:secret@example.com/ds.json", "cannot be a URL: download it first$"),
        (f"{ACCELERATE}  offload_optimizer_device: gpu", "is 'gpu', not none, cpu or nvme"),
        pytest.param("a: " + "[" * 101 + "]" * 101, "more than 100 levels", id="deep"),
        pytest.param("a: " + "[" * 2000, "more than 100 levels", id="deeper"),
        ("a: &a [*a]", "more than 100 levels"),
        pytest.param(BOMB, "more than 200,000 values", id="aliases"),
    ],
)
def test_a_bad_yaml_is_one_clear_error(site, text, message):
    with pytest.raises(UsageError, match=message):
        ops(site.write("a.yaml", text).name)


def test_any_damage_gives_ops_or_a_reason(site):
    chance, outcomes = random.Random(6), set()
    for _ in range(1500):
        name, text = chance.choice(
            [("a.yaml", LLAMA_FACTORY), ("a", ACCELERATE + "  zero_stage: 2"), ("a.json", OFFLOAD)]
        )
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(text))
            text = (
                text[:at]
                + chance.choice([*"{}[]:,'\"\\#&*!|>%?-\n\t\x1b", "", "!!int ", "/*"])
                + text[at + chance.randrange(4) :]
            )
        (site.folder / name).write_text(text)
        try:
            outcomes.add(str(ops(name)))
        except UsageError:
            outcomes.add("a reason")
    assert outcomes >= {"a reason", "['cpu_adam']"}


def test_a_dry_run_shows_the_way_to_each_setting_and_says_when_there_is_no_op(site):
    site.write("sft.yaml", LLAMA_FACTORY)
    site.write("plain.yaml", "base_model: x")
    ran = site.opcache("warm", "--dry-run", "--config", "sft.yaml", "--config", "plain.yaml")
    assert "sft.yaml: examples/ds.json: zero_optimization.offload_optimizer.device is cpu" in ran.out
    assert "plain.yaml does not use DeepSpeed" in ran.err
