import pytest


@pytest.mark.parametrize("start", ["within(5, work)", "list(in_parallel(work, [0], 2))[0]"])
def test_a_fork_waits_for_a_thread_that_is_still_running_its_native_clean_up(site, start):
    site.script(f"""
        import ctypes, threading
        from opcache.host.deadline import within
        from opcache.host.parallel import in_parallel
        libc, key = ctypes.CDLL(None), ctypes.c_uint()
        libc.pthread_key_create(ctypes.byref(key), libc.usleep)  # as OpenSSL has a function run when a thread ends
        def work(*_):
            libc.pthread_setspecific(key, ctypes.c_void_p(200_000))
            return threading.get_native_id()
        thread = {start}
        if os.fork() == 0:
            os._exit(0)
        result(os.path.exists(f"/proc/self/task/{{thread}}"))
    """)
    assert site.call("python", "job.py").result is False
