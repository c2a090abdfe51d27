"""Keep what Inductor has measured, for the model of GPU or CPU that measured it.

Only timings are stored, so whatever wins is always one of the job's own candidates.
"""

from __future__ import annotations

import inspect
import json
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from types import ModuleType
from typing import TYPE_CHECKING, Any

from opcache.adapters.inductor import gpu, level
from opcache.adapters.inductor.request import TIMINGS, as_json, content, request_of
from opcache.environment.torch import installed_torch
from opcache.model.request import Request, digest_of

if TYPE_CHECKING:
    from opcache.adapters.protocol import Cache

_FILE = "timings.json"
_thread = threading.local()  # `timings` is set while a kernel is being tuned


def patch_choices(module: ModuleType, cache: Cache) -> bool:
    """Hook the choice among a matmul's implementations, and that of whether to pad it. Both shape a graph."""
    choices: Any = vars(module).get("PersistentCache")
    values: Any = vars(module).get("LocalCache")
    if not (hasattr(choices, "lookup") and hasattr(values, "lookup") and hasattr(values, "set_value")):
        return False
    time_choices, get, put = choices.lookup, values.lookup, values.set_value
    signature = inspect.signature(time_choices)

    @wraps(time_choices)
    def timed(*args: Any, **kwargs: Any) -> Any:
        given = dict(signature.bind(*args, **kwargs).arguments)
        candidates = {choice: choice.hash_key() for choice in given.pop("choices")}
        asked = [value for name, value in given.items() if name not in ("self", "benchmark") and value is not None]
        request = _request(str(given["op"]), [asked, sorted(candidates.values())], cache)
        with _stored(request, cache) as timings:
            if timings.keys() >= set(candidates.values()):
                return {choice: timings[name] for choice, name in candidates.items()}
            measured = time_choices(*args, **kwargs)
            # A candidate may have failed for a reason that passes, such as a missing compiler or a full GPU.
            if measured.keys() >= candidates.keys() and all(map(math.isfinite, measured.values())):
                timings.update({name: measured[choice] for choice, name in candidates.items()})
            return measured

    @wraps(get)
    def lookup(self: Any, *keys: str) -> Any:
        with _stored(_request("padding", keys, cache), cache) as timings:
            if not timings and (value := get(self, *keys)) is not None:
                timings["value"] = value
            return timings.get("value")

    @wraps(put)
    def set_value(self: Any, *keys: str, value: Any) -> None:
        put(self, *keys, value=value)
        with _stored(_request("padding", keys, cache), cache) as timings:
            timings.setdefault("value", value)

    choices.lookup, values.lookup, values.set_value = timed, lookup, set_value
    return True


def patch_kernels(module: ModuleType, cache: Cache) -> bool:
    """Hook the choice of a Triton kernel's config, which is made when the kernel is first launched."""
    tuner: Any = vars(module).get("CachingAutotuner")
    if not all(hasattr(tuner, name) for name in ("bench", "benchmark_all_configs", "coordinate_descent_tuning")):
        return False
    measure = tuner.bench

    @wraps(measure)
    def bench(self: Any, launcher: Any, *args: Any, **kwargs: Any) -> Any:
        timings = getattr(_thread, "timings", None)
        if timings is None:
            return measure(self, launcher, *args, **kwargs)
        if (config := str(launcher.config)) not in timings:
            timings[config] = measure(self, launcher, *args, **kwargs)
        return timings[config]

    def with_timings(search: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(search)
        def searched(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not self.filename or self.device_props.type not in ("cuda", "hip"):
                return search(self, *args, **kwargs)
            asked = [search.__name__, os.path.basename(self.filename)]  # which is a hash of the kernel's source
            with _stored(_request("configs", asked, cache), cache) as _thread.timings:
                try:
                    return search(self, *args, **kwargs)
                finally:
                    _thread.timings = None

        return searched

    tuner.bench = bench
    tuner.benchmark_all_configs = with_timings(tuner.benchmark_all_configs)
    tuner.coordinate_descent_tuning = with_timings(tuner.coordinate_descent_tuning)
    return True


def _request(name: str, asked: Sequence[object], cache: Cache) -> Request:
    torch, text = sys.modules["torch"], repr(asked)
    if torch.cuda.is_initialized() and "'cpu'" not in text:
        machine: Mapping[str, str] = gpu.fields(torch.cuda.current_device())
    else:
        machine = {**level.fields(), "cpu model": level.model()}
    fields = {"what is timed": digest_of(f"{text} {gpu.precisions()}".encode()), **machine}
    return request_of(TIMINGS, name[:80], {**installed_torch(cache.node_folder).fields(), **fields})


@contextmanager
def _stored(request: Request, cache: Cache) -> Iterator[dict[str, Any]]:
    """Yield the stored timings, or an empty table. If the block adds to it, publish it."""
    config = sys.modules["torch._inductor.config"]
    if config.force_disable_caches or not config.autotune_local_cache:  # the job wants to measure
        yield {}
        return
    stored = cache.choose(request, lambda served: dict(json.loads(content(served, _FILE)))) or {}
    began, timings = time.perf_counter(), dict(stored)
    yield timings
    if len(timings) > len(stored):
        cache.publish(request, {_FILE: as_json(timings)}, _FILE, time.perf_counter() - began)
