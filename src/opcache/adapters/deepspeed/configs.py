"""From what `--config` is given to the DeepSpeed config in it or behind it."""

from __future__ import annotations

import base64
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from reprlib import repr as brief
from typing import Any, NamedTuple

from opcache.adapters.deepspeed import config_ops
from opcache.adapters.deepspeed.documents import parse_hjson, parse_yaml
from opcache.environment.packages import folders_of
from opcache.host.deadline import require_answer
from opcache.host.textfile import decoded, read_text
from opcache.model.errors import UsageError
from opcache.model.text import suggestion

_ACCELERATE = ("distributed_type", "compute_environment", "deepspeed_config")
# Keys of LLaMA-Factory, axolotl, ms-swift and Hugging Face's Trainer.
_TRAINER = "deepspeed dist_config model_name_or_path finetuning_type base_model tuner_type train_type rlhf_type".split()
_TRAINING = ("dataset", "output_dir", "learning_rate")
_STARTS_WITH_A_BRACE = re.compile(r"(?:\s|(?:#|//)[^\n]*\n|/\*(?:(?!\*/).)*\*/)*\{", re.DOTALL)


class Config(NamedTuple):
    label: str  # for people; never the text itself, which may hold a secret
    ops: Sequence[tuple[str, str]] | None  # each with the setting that asks for it; None if DeepSpeed is not used


def read_config(given: str) -> Config:
    label, document = _document(given)
    if not isinstance(document, dict):
        raise _no_config(label)
    if any(key in document for key in _ACCELERATE):
        return _of_accelerate(document, label)
    if any(key in document for key in _TRAINER) or ("model" in document and any(key in document for key in _TRAINING)):
        return _of_trainer(document, label)
    if not config_ops.resembles_one(document):
        raise _no_config(label)
    return _configured(label, document)


def _of_accelerate(document: Mapping[str, Any], label: str) -> Config:
    section = document.get("deepspeed_config") or {}
    kind = str(document.get("distributed_type", "DEEPSPEED" if section else "")).upper()
    if kind != "DEEPSPEED":
        if section and not re.fullmatch(r"NO|FALSE|FSDP|TP|XLA|TPU|MEGATRON_LM|MULTI_[A-Z]+", kind):
            raise UsageError(f"{label} has a deepspeed_config, and its distributed_type {brief(kind)} is not DEEPSPEED")
        return Config(label, None)
    if isinstance(section, str):
        return _configured(*_named_by(label, "deepspeed_config", section))
    if not isinstance(section, dict):
        raise UsageError(f"{label}: deepspeed_config is {brief(section)}, not a section")
    if section.get("deepspeed_config_file") not in (None, "", "none"):
        return _configured(*_named_by(label, "deepspeed_config_file", section["deepspeed_config_file"]))
    devices = {f"offload_{what}": {"device": section.get(f"offload_{what}_device")} for what in ("optimizer", "param")}
    config = _configured(label, {"zero_optimization": devices})
    spelled = [(op, re.sub(r"zero_optimization\.(\w+)\.device", r"\1_device", why)) for op, why in config.ops or ()]
    return config._replace(ops=spelled)


def _of_trainer(document: Mapping[str, Any], label: str) -> Config:
    key, value, nested = "deepspeed", document.get("deepspeed"), document.get("dist_config")
    if not value and isinstance(nested, dict) and nested.get("name") == "deepspeed":
        key, value = "dist_config.config_file", nested.get("config_file")
    elif not value:
        return Config(label, None)
    config = _configured(*_named_by(label, key, value), str(document.get("optim") or document.get("optimizer") or ""))
    more = [("dc", "deepcompile")] if document.get("deepcompile") is True else []
    if teacher := document.get("teacher_deepspeed"):
        ops = _configured(*_named_by(label, "teacher_deepspeed", teacher)).ops or ()
        more += [(op, f"teacher_deepspeed: {why}") for op, why in ops]
    return config._replace(ops=[*(config.ops or ()), *more])


def _configured(label: str, config: Any, trainers_optimizer: str = "") -> Config:
    config_ops.require_valid(config, label)
    return Config(label, list(config_ops.ops_for(config, trainers_optimizer)))


def _named_by(label: str, key: str, value: Any) -> tuple[str, Any]:
    if isinstance(value, dict):
        return f"{label}: {key}", value
    if not isinstance(value, str):
        raise UsageError(f"{label}: {key} is {brief(value)}, and must be a DeepSpeed config or name one")
    try:
        inner, config = _document(value, beside=label)
    except UsageError as error:
        raise UsageError(f"{label}: {key}: {error}") from None
    return f"{label}: {inner}", config


def _document(given: str, beside: str | None = None) -> tuple[str, Any]:
    path = next(filter(_is_file, _paths(given, beside)), None)
    if path:
        return path, _parsed(read_text(path), path)
    if _STARTS_WITH_A_BRACE.match(given):
        return "the inline config", parse_hjson(given, "the inline config")
    presets = swift_presets()
    if given in presets:
        return f"ms-swift's {given}", parse_hjson(read_text(presets[given]), presets[given])
    if text := _from_base64(given):
        return "the base64 config", parse_hjson(text, "the base64 config")
    if re.match(r"\w+://", given):
        raise UsageError("a config cannot be a URL: download it first")
    if re.fullmatch(r"zero[\w-]*", given):
        hint = suggestion(given, sorted(presets)) if presets else " ms-swift is not installed; see `opcache recipes`."
        raise UsageError(f"{given} is neither a file nor a preset of ms-swift.{hint}")
    if not given or "\0" in given or "\n" in given or len(given) > 255:
        raise UsageError("a config must be a file, a preset of ms-swift, JSON in braces, or base64 of that")
    return given, _parsed(read_text(given), given)  # for its error


def _is_file(path: str) -> bool:
    """Return True for a file or a pipe. Inline text is not waited for, since the wait's message would show it."""
    if not _STARTS_WITH_A_BRACE.match(path):
        require_answer(path)
    return os.path.exists(path) and not os.path.isdir(path)


def _paths(given: str, beside: str | None) -> Iterator[str]:
    """Yield the paths that a name may mean. A trainer's working folder is this one, or likely one above its config."""
    yield os.path.expanduser(given)
    if beside and os.path.isfile(beside):
        yield from (str(folder / given) for folder in Path(beside).absolute().parents)


def _parsed(text: str, path: str) -> Any:
    ending = os.path.splitext(path)[1].lower()
    if ending in (".yaml", ".yml"):
        return parse_yaml(text, path)
    if ending in (".json", ".hjson") or _STARTS_WITH_A_BRACE.match(text):
        return parse_hjson(text, path)
    if inner := _from_base64(text):
        return parse_hjson(inner, path)
    try:
        return parse_yaml(text, path)
    except UsageError as error:
        with suppress(UsageError):  # hjson needs no outer braces
            if config_ops.resembles_one(document := parse_hjson(text, path)):
                return document
        raise UsageError(f"{_no_config(path)}. Read as YAML, {error}") from None


def _from_base64(given: str) -> str | None:
    """Return the config that this is the base64 of: in either alphabet, padded or not, and perhaps wrapped."""
    with suppress(ValueError, UsageError):
        letters = "".join(given.split()).rstrip("=")
        text = decoded(base64.b64decode(letters + "=" * (-len(letters) % 4), b"-_", validate=True), "")
        if _STARTS_WITH_A_BRACE.match(text) and ":" in text:
            return text
    return None


def swift_presets() -> dict[str, str]:
    """Return ms-swift's presets by name. They are read from its installed files, since they vary by release."""
    folders = [Path(root, folder) for root in folders_of("swift") for folder in ("llm/ds_config", "config")]
    found = {path.stem: str(path) for folder in folders for path in folder.glob("zero*.json")}
    return {**{name.replace("_", "-"): path for name, path in found.items()}, **found}


def _no_config(label: str) -> UsageError:
    return UsageError(f"{label} is not a training config of DeepSpeed, accelerate, LLaMA-Factory, axolotl or ms-swift")
