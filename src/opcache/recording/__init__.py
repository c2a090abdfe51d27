"""`opcache warm -- COMMAND`: run a job, and keep all that it asks for. `run.py` tells the whole story."""
