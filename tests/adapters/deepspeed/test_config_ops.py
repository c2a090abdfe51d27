import json
import re

import pytest
from harness import ROOT

from opcache.adapters.deepspeed.catalogue import ops_of
from opcache.adapters.deepspeed.configs import read_config
from opcache.model.errors import UsageError

OFFLOAD = "zero_optimization: {stage: 2, offload_optimizer: {device: 'cpu'}}"


@pytest.mark.parametrize(
    ("text", "ops"),
    [
        ("optimizer: {type: 'AdamW'}", ["fused_adam"]),
        (f"optimizer: {{type: 'adamW'}}\n{OFFLOAD}", ["cpu_adam"]),
        ("optimizer: {type: 'Adam'}\nzero_optimization: {offload_optimizer: {device: 'none'}}", ["fused_adam"]),
        ("optimizer: {type: 'Adam'}\nzero_optimization: {cpu_offload: true}", ["cpu_adam"]),
        ("optimizer: {type: 'Adam', params: {torch_adam: true}}\nzero_optimization: true", []),
        ("optimizer: {type: 'Adagrad'}", []),
        (f"optimizer: {{type: 'Adagrad'}}\n{OFFLOAD}", ["cpu_adagrad"]),
        (f"optimizer: {{type: 'Lion'}}\n{OFFLOAD}", ["cpu_lion"]),
        ("optimizer: {type: 'Lamb'}", ["fused_lamb"]),
        (f"optimizer: {{type: 'SGD'}}\n{OFFLOAD}", []),
        (OFFLOAD, ["cpu_adam"]),
        (OFFLOAD.replace("stage: 2", "reflow: {}"), ["cpu_adam", "reflow_cpu_adam"]),
        ("optimizer: {type: 'Adam'}\nzero_optimization: {cpu_offload: 'false'}", ["fused_adam"]),
        ("optimizer: {type: 'Adam'}\nzero_optimization: {\ncpu_offload: False,\n}", ["fused_adam"]),
        (f"optimizer: {{type: 'Adam'}}\n{OFFLOAD.replace('cpu', 'auto')}", ["fused_adam", "cpu_adam"]),
        (f"{OFFLOAD}\nzero_force_ds_cpu_optimizer: false", []),
        ("zero_optimization: {offload_param: {device: 'nvme'}}\naio: {use_gds: true}", ["async_io", "gds"]),
        ("zero_optimization: {zero_quantized_weights: true}", ["quantizer"]),
        ("weight_quantization: {quantized_initialization: {num_bits: 4}}", ["quantizer"]),
        ("weight_quantization: {post_init_quant: {fc: {num_bits: 8}}}", ["quantizer"]),
        (
            f"optimizer: {{type: 'Lion'}}\n{OFFLOAD.replace('stage: 2', 'reflow: {}')}",
            ["cpu_lion", "reflow_cpu_lion", "reflow_cpu_adam"],
        ),
        ("zero_optimization: {zenflow: {overlap_step: true}}", ["cpu_adam"]),
        ("tensor_parallel: {autotp_size: 2}", ["custom_collective"]),
        ("tensor_parallel: {autotp_size: 'auto'}", ["custom_collective"]),
        ("tensor_parallel: {autotp_size: 1}", []),
        ("tensor_parallel: {autotp_size: 4}", []),
        ("tensor_parallel: {tp_size: 2}", ["custom_collective"]),
        ("kernel_inject: true\ntp: {tp_size: 2}", ["transformer_inference", "custom_collective"]),
        ("replace_with_kernel_inject: false\nmp_size: 2", ["custom_collective"]),
        ("zero_optimization: {stage: 3}\ncompile: {deepcompile: true}", ["dc"]),
        ("zero_optimization: true\ncompile: {deepcompile: true, passes: ['z1']}", ["dc"]),
        ("zero_optimization: {stage: 1}\ncompile: {deepcompile: true, passes: ['autosp']}", []),
        ("zero_optimization: {stage: 1}\ncompile: {deepcompile: true, passes: ['autotp']}", []),
        ("zero_optimization: {stage: 0}\ncompile: {deepcompile: true}", []),
        ("zero_optimization: {stage: 3}\ncompile: {deepcompile: false}", []),
    ],
)
def test_a_config_asks_for_its_ops(tmp_path, text, ops):
    (tmp_path / "ds.json").write_text(f"{{ // a comment\n{text}\n}}")
    assert [op for op, _ in read_config(str(tmp_path / "ds.json")).ops] == ops


def test_the_docs_say_what_asks_for_each_op_of_the_installed_deepspeed():
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/configs.md").read_text()))
    assert {*ops_of("cpu"), *ops_of("cuda")} - documented == set()


def test_tensor_parallelism_on_the_cpu_accelerator_lacks_nothing(site):
    ran = site.opcache("warm", "--dry-run", "--json", "--gpu", "none", "--config", "{tensor_parallel: {tp_size: 2}}")
    assert list(ran.statuses) == ["deepspeed_shm_comm"]
    assert "warning" not in ran.err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not a training config"),
        (b"[1]", "is not a training config"),
        (b'{"model_type": "gpt2", "fp16": true}', "is not a training config"),
        (b'{"optimizer": "adam"}', "optimizer is 'adam', not a section"),
        (b'{\n"optimizer": {\n"type" "x"}}', "line 3"),
        (b'{"fp16": "auto,\n}', "line 1: .* lacks its closing quote"),
        (b'{"zero_optimization": {"offload_optimiser": {}}}', "Did you mean offload_optimizer"),
        (b'{"distributed_type": "DEEPSPED", "deepspeed_config": {"zero_stage": 2}}', "is not DEEPSPEED"),
        (b'{"fp16": {}, "fp16": {}}', "'fp16' twice"),
        (b'{"fp16": {} /* open', "not valid JSON or hjson"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(b" " * 2**21, "larger than 1 MiB", id="large"),
        (b"\x7fELF\x02\x01\0\0", "not a text file"),
    ],
)
def test_a_bad_config_is_one_clear_error(tmp_path, content, message):
    (tmp_path / "ds.json").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_config(str(tmp_path / "ds.json"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"optimizer": {"type": "AdamW "}}', "no optimizer's name"),
        ('{"zero_optimization": {"offload_optimizer": "cpu"}}', "wants a section with a device"),
    ],
)
def test_a_value_that_deepspeed_would_refuse_does_not_silently_mean_no_op(site, text, message):
    with pytest.raises(UsageError, match=message):
        read_config(str(site.write("config.json", text)))


@pytest.mark.slow
def test_the_ops_are_those_that_real_deepspeed_asks_for(site):
    small = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"), 1000)
    sizes = {"param": {"buffer_size": 4096, "max_in_cpu": 4096}, "optimizer": {}}

    def nvme(what):
        return {"stage": 3, f"offload_{what}": {"device": "nvme", "nvme_path": str(site.folder), **sizes[what]}}

    zeros = [None, True, {"stage": 2, "cpu_offload": True}, {"stage": 3, "offload_optimizer": {"device": "none"}}]
    zeros += [{"stage": stage, "offload_optimizer": {"device": "cpu"}} for stage in (0, 2, 3)]
    pairs = [({"type": "adamW"}, zero) for zero in [*zeros, {"stage": 3, "offload_param": {"device": "cpu"}}]]
    pairs += [({"type": name}, zero) for name in ("ADAM", "Adagrad", "lion", "Lamb", "SGD") for zero in zeros[::5]]
    pairs += [({"type": "Adam", "params": {"torch_adam": True}}, zero) for zero in zeros[::5]]
    pairs += [({"type": "Adam"}, zero) for zero in (nvme("param"), nvme("optimizer"))]
    pairs += [({"type": "Adam"}, {"stage": 3, "zero_quantized_weights": True}), (None, {"stage": 3})]
    paths = []
    for optimizer, zero in pairs:
        config = {"train_batch_size": 1, "zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
        config.update({"optimizer": {"params": {"lr": 0.1}, **optimizer}} if optimizer else {})
        config.update({"zero_optimization": zero if zero is True else {**zero, **small}} if zero else {})
        paths.append(site.write(f"{len(paths)}.json", json.dumps(config)))
    out = site.call("python", ROOT / "tests/data/ops_asked.py", *paths).out
    answers = [json.loads(line[6:]) for line in out.splitlines() if line.startswith("ASKED ")]
    ours = [[sorted({op for op, _ in read_config(str(path)).ops}), None] for path in paths]
    assert len(answers) == len(ours)
    assert [(pair, one, truth) for pair, one, truth in zip(pairs, ours, answers) if one != truth] == []
