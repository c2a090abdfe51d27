"""Find a partition's targets by running a short Slurm job, a visit, on each kind of node. Slurm cannot tell them."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import cached_property, partial

from opcache.adapters import kind_named
from opcache.builder.slurm.kinds import Node, kinds_of
from opcache.builder.slurm.queue import Queue, Refusal, Task, ask
from opcache.environment.torch import torch_if_any
from opcache.host import cpu, features
from opcache.host.capacity import MEMORY_PER_COMPILER
from opcache.model.errors import BuildError, UsageError
from opcache.model.goal import BuildGoal
from opcache.model.target import Target, join_gpus, level_of
from opcache.model.text import count, some_of, suggestion

_MOST_CPUS = 4  # an op has few files
_USABLE = ("alloc", "comp", "idle", "mix", "plnd", "resv")


class Partition:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._visited: dict[bool, list[Target]] = {}
        self._unreachable: set[str] = set()  # the nodes whose visit failed, and on which a build might too

    def targets(self, with_gpus: bool) -> list[Target]:
        """Return the targets of the partition's nodes. Unless `with_gpus`, no GPU is asked for, or waited for."""
        if True not in self._visited and with_gpus not in self._visited:
            self._visited[with_gpus] = self._visit(with_gpus)
        return self._visited[max(self._visited)]

    def narrowed(self, goal: BuildGoal) -> BuildGoal:
        """Keep only those features of the visited CPUs that the code names, so that like kinds share a build."""
        request, visited = goal.request, {target.cpu for some in self._visited.values() for target in some}
        is_native = kind_named(request.kind).is_native(request)

        def narrow(described: str | None) -> str | None:
            if described is None or described not in visited:
                return described
            level = level_of(described)
            named = features.mentioned(request, request.paths.values(), level) if is_native else ()
            return features.description(level, (name for name, _ in named), partial(features.of, described))

        return replace(goal, targets=list(dict.fromkeys(one._replace(cpu=narrow(one.cpu)) for one in goal.targets)))

    def resources(self) -> list[str]:
        """Return options for a building task that every node can meet, where the user has given none."""
        options, each = self._queue.options, MEMORY_PER_COMPILER // 2**20
        nodes = {node.name: node for kind in self._kinds for node in kind if node.name not in self._unreachable}
        memory = min(node.megabytes for node in nodes.values())
        counted = memory >= each  # a site that does not count memory says that a node has 1 MB
        asked = options.value("--cpus-per-task") or ""
        cpus = min(_MOST_CPUS, *(node.cpus for node in nodes.values()), memory // each if counted else _MOST_CPUS)
        chosen = [] if options.has("--cpus-per") else [f"--cpus-per-task={cpus}"]
        others = [name for name in self._nodes if name not in nodes]
        chosen += [f"--exclude={','.join(others)}"] if others else []
        wanted = each * (int(asked) if asked.isdecimal() else cpus)
        return chosen + ([f"--mem={min(wanted, memory)}M"] if counted and not options.has("--mem") else [])

    @cached_property
    def _nodes(self) -> dict[str, Node]:
        rows = _sinfo("%P|%N|%c|%m|%G|%t|%f")
        partitions = {row[0].rstrip("*"): row[0].endswith("*") for row in rows}
        named = self._queue.options.value("--partition")
        chosen = named.split(",") if named else [name for name, is_default in partitions.items() if is_default]
        for name in chosen:
            if name not in partitions:
                raise UsageError(f"Slurm has no partition {name!r}.{suggestion(name, list(partitions))}")
        if not chosen:
            raise UsageError(f"name a partition, as in `--slurm -p NAME`. There are: {some_of(list(partitions), 40)}.")
        return {
            node: Node(node, _number(cpus), _number(memory), _gpus(gres), features, state.startswith(_USABLE))
            for partition, node, cpus, memory, gres, state, features in rows
            if partition.rstrip("*") in chosen
        }

    @cached_property
    def _kinds(self) -> list[list[Node]]:
        only, excluded = (self._queue.options.value(name) for name in ("--nodelist", "--exclude"))
        names = {row[0] for row in _sinfo("%N", "--nodes", only)} if only else set(self._nodes)
        names -= {row[0] for row in _sinfo("%N", "--nodes", excluded)} if excluded else set()
        kinds = kinds_of(node for name, node in self._nodes.items() if name in names)
        if not kinds:
            raise UsageError("--nodelist and --exclude leave none of the partition's nodes")
        return kinds

    def _visit(self, with_gpus: bool) -> list[Target]:
        """Return the targets of the kinds that answer. The others get a warning, unless none answers."""
        queue = self._queue
        visits, failures = self._submit_visits(with_gpus)
        queue.say(f"asking {count(len(visits), 'kind')} of node for their hardware; --gpu and --cpu skip this")
        targets, answered = set(), set()
        for task, value, error in queue.outcomes():
            if error:
                log = f"\nThe whole log is in {task.log}" if task.log.exists() else ""
                failures.append((visits[task], f"{error}{log}"))
                continue
            machine, target = value
            if machine != cpu.machine():
                raise UsageError(f"{some_of(visits[task])}: {machine}, and this Python is for {cpu.machine()}")
            queue.say(f"{some_of(visits[task])}: {target._replace(cpu=level_of(target.cpu)).label()}")
            targets.add(target)
            answered.update(visits[task])
        problems = [f"cannot learn the hardware of {some_of(names)}: {reason}" for names, reason in failures]
        if not targets:
            raise BuildError("\n".join(problems))
        for problem in problems:
            queue.say(f"warning: {problem}\nJobs on those nodes may miss. --gpu and --cpu can name their hardware.")
        self._unreachable = {name for names, _ in failures for name in names} - answered
        return sorted(targets, key=Target.label)

    def _submit_visits(self, with_gpus: bool) -> tuple[dict[Task, list[str]], list[tuple[list[str], str]]]:
        """Return the nodes that each visit stands for, and the nodes that Slurm refused a visit to, with its reason."""
        queue, refusals, visits = self._queue, [], {}
        for kind in self._kinds:
            names = [node.name for node in kind]
            if not any(node.in_service for node in kind):
                queue.say(f"warning: nothing is built for {some_of(names)}, which Slurm has out of service")
                continue
            others = ",".join(sorted(self._nodes.keys() - names))
            ask_for_gpus = with_gpus and not queue.options.decide_gpus
            for gres in [[queue.options.one_gpu(gpu)] for gpu in kind[0].gpus if ask_for_gpus] or [[]]:
                try:
                    visits[queue.submit(look, [with_gpus], [*gres, *[f"--exclude={others}"] * bool(others)])[0]] = names
                except Refusal as refusal:
                    refusals.append((names, refusal))
        # This refusal means that --constraint or --gres rules the kind out.
        unexpected = [(names, one) for names, one in refusals if "node configuration is not available" not in str(one)]
        if not visits:
            if refusals:
                raise (unexpected or refusals)[0][1]
            raise BuildError("none of the partition's nodes is in service")
        return visits, [(names, str(refusal)) for names, refusal in unexpected]


def look(with_gpus: bool) -> tuple[str, Target]:
    """Return the architecture and the target of the node that this runs on."""
    gpus = torch_if_any(None).node().gpus() if with_gpus else None
    return cpu.machine(), Target(features.this_cpu(), join_gpus(gpus or ()))


def _sinfo(columns: str, *options: str) -> list[list[str]]:
    answer, width = ask("sinfo", "--noheader", "--Node", "--all", f"--format={columns}", *options), columns.count("|")
    if not answer.ok:
        raise BuildError(f"cannot ask Slurm about its nodes: {answer.output.strip()}")
    return [line.strip().split("|", width) for line in answer.output.splitlines() if line.count("|") >= width]


def _number(text: str) -> int:
    return int(text.rstrip("+")) if text.rstrip("+").isdecimal() else 1


def _gpus(gres: str) -> tuple[str, ...]:
    """Return the kinds of GPU in text such as `gpu:a100:4(S:0-1),shard:16`."""
    return tuple(re.findall(r"(?:^|,)(gpu(?::[^:,]+)?):(?!0\b)\d+(?=,|$)", re.sub(r"\(.*?\)|:no_consume", "", gres)))
