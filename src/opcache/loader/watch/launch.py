"""Put the stand-ins before a job's first command. It may be a script that compiles before any Python starts."""

from __future__ import annotations

import os
from collections.abc import Mapping

from opcache.loader.watch import paths
from opcache.loader.watch.hooks import may_start_tools


def watched(command: list[str], environment: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """Return the command and the variables to start a job with."""
    if paths.is_disabled(environment):
        return command, dict(environment)
    first = paths.command_for(paths.FIRST_COMMAND) if may_start_tools(command) else []
    return [*first, *command], paths.with_stand_ins(environment, paths.launch_fronts(os.get_exec_path(environment)))
