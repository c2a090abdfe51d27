"""The benchmarks behind docs/performance.md, one module for each. Run them with `scripts/benchmark`.

`probe.py` and `triton_job.py` are the jobs that get timed. They run as scripts, with this folder first on `sys.path`,
so no module here may have the name of a package that they import, such as `triton`.
"""
