"""The watch: see every compiler that a job starts, whichever library starts it, and put opcache in its place.

In the job, `hooks.py` reroutes a tool's start to `tools/main.py`, and `gate.py` answers a look for a tool that the node
lacks. Programs other than Python find the scripts in `tools/` first on their PATH. Either way `serve.py` then runs in
the tool's place.
"""
