"""A job's own alarm reaches the job, whatever opcache is waiting for."""

import pytest

WAITS = {
    "another rank": "with node_lock('./lock', 60, print), node_lock('./lock', 60, print): pass",
    "a slow store": "Tier(Slow(), 'store', False, 60).absent()",
}


@pytest.mark.parametrize("wait", WAITS)
def test_an_alarm_that_raises_timeout_error_is_not_taken_for_opcaches_own(site, wait):
    site.script(f"""
        import signal, time
        from opcache.host.node_lock import node_lock
        from opcache.store.tier import Tier
        class Slow:
            location, workers = "store", 1
            def absent(self): time.sleep(60)
        def late(*_): raise TimeoutError("the job's")
        signal.signal(signal.SIGALRM, late), signal.alarm(1)
        try:
            {WAITS[wait]}
        except TimeoutError as error: result(str(error))
    """)
    assert site.call("python", "job.py").result == "the job's"
