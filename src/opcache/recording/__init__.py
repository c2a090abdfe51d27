"""`opcache warm -- COMMAND`: run a job, and keep all that it asks for. Start with `run.py`."""
