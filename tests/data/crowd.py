"""Eight nodes of eight ranks load extensions at once, and some of the ranks are killed: crowd.py SEED STORE...

The ranks are forked, since importing torch 64 times would take minutes. Each node has a folder of its own, and takes
the next of the stores. Prints, for each rank, the value that it wanted and the one that it got, or how it ended.
"""

import gc
import json
import os
import random
import signal
import sys
import traceback
from contextlib import suppress

import boto3
from torch.utils import cpp_extension

import opcache
from opcache.store import leases

NODES, RANKS, PATIENCE = 8, 8, 900
SEED, *STORES = sys.argv[1:]
STEPS = ("os.mkdir", "os.link", "os.rename", "os.remove", "os.chmod", "http.client.send", "subprocess.Popen")
chance = random.Random(SEED)
# From which event a builder counts its steps, and at which of them it dies. A build is opened and then published.
DEATHS = {"subprocess.Popen": chance.randrange(12), "ctypes.dlopen": chance.randrange(12)}
DEATHS["claim"] = chance.randrange(4)


def first_to(event):
    with suppress(FileExistsError):
        os.close(os.open(f"killed at {event}", os.O_CREAT | os.O_EXCL))
        return True
    return False


def watch(steps_left):
    built = False

    def hook(event, arguments):
        nonlocal steps_left, built
        built = built or event == "subprocess.Popen"
        if event in ("os.link", "http.client.send") and ".0.claim" in str(arguments[1]):
            phase = "claim"
        else:
            phase = event if built and (event != "ctypes.dlopen" or str(arguments[0]).endswith("/ext.so")) else None
        if steps_left is None and phase in DEATHS and first_to(phase):
            steps_left = DEATHS[phase]
        if steps_left is not None and event in STEPS:
            steps_left -= 1
            if steps_left < 0:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def rank(node, wanted, steps_left):
    signal.alarm(PATIENCE)
    leases._process_table = lambda: f"node {node}"  # or else all would know at once that a holder has died
    os.makedirs(f"nodes/{node}", 0o700, exist_ok=True)
    with suppress(FileExistsError):
        os.symlink(f"{os.environ['OPCACHE_NODE_DIR']}/trials", f"nodes/{node}/trials")
    opcache.activate(STORES[node % len(STORES)], compile="missing", node_dir=f"nodes/{node}")
    watch(steps_left)
    return cpp_extension.load("ext", ["src/ext.cpp"], extra_cflags=[f"-DWANTED={wanted}"]).value()


boto3.session.Session("unused", "unused", region_name="none")  # its imports
gc.freeze()
ranks = {}
for number in range(NODES * RANKS):
    wanted, steps_left = 1 + number % 2, chance.randrange(30) if chance.random() < 0.15 else None
    if not (process := os.fork()):
        try:
            os._exit(100 + rank(number // RANKS, wanted, steps_left))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    ranks[process] = wanted
ends = [(wanted, os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])) for process, wanted in ranks.items()]
print("RESULT", json.dumps([[wanted, "killed" if end == -signal.SIGKILL else end - 100] for wanted, end in ends]))
