"""The process that runs a library's build code. It leaves each build's commands, or its error, in its folder."""

from __future__ import annotations

import gc
import json
import os
import pickle
import traceback
from pathlib import Path
from typing import Any

from opcache.adapters.protocol import CommandProducer, Unbuildable
from opcache.model.errors import OpcacheError
from opcache.model.request import Inputs, Request
from opcache.model.target import Target

ANSWER, LOG = "answer.json", "worker.log"


def main(path: str) -> None:
    gc.disable()  # collecting takes a quarter of the time of importing torch
    kind, text = pickle.loads(Path(path).read_bytes())  # from the builder, in its private folder
    builds = [(Request(Inputs(*one[0]), *one[1:]), Target(*target), folder) for one, target, folder in json.loads(text)]
    producer: CommandProducer = kind.producer()
    producer.prepare(builds[0][0].spec)
    for request, target, folder in builds:
        # Build code keeps state and changes the environment, so each gets a copy of this process.
        child = os.fork()
        if child == 0:
            try:
                log = os.open(f"{folder}/{LOG}", os.O_WRONLY | os.O_CREAT, 0o600)
                os.dup2(log, 1)
                os.dup2(log, 2)
                Path(folder, ANSWER).write_text(json.dumps(_answer(producer, request, target, folder)))
            finally:
                os._exit(0)
        os.waitpid(child, 0)
    os._exit(0)  # torch takes a second to shut down


def _answer(producer: CommandProducer, request: Request, target: Target, folder: str) -> dict[str, Any]:
    try:
        return {"commands": producer.commands(request, target, folder)}
    except Exception as error:
        traceback.print_exc()
        known = isinstance(error, (Unbuildable, OpcacheError))
        message = str(error) if known else f"{type(error).__name__}: {error}"
        return {"error": message, "unbuildable": isinstance(error, Unbuildable)}
