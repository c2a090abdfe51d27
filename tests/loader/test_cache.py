"""The cache, as a hook calls it."""


def test_threads_that_make_their_first_requests_together_do_not_wait_for_their_own_locks(site):
    site.script("""
        import threading
        from opcache.adapters.triton.request import for_kernel
        from opcache.loader.cache import current_cache
        cache, found = current_cache({}), []
        def kernel(number):
            request = for_kernel({"inputs": ["triton-kernel", f"k{number}", {}, {}], "gpu": "9.0"})
            with cache.lock(request):
                found.append(cache.look_up(request))
        threads = [threading.Thread(target=kernel, args=(number,)) for number in range(4)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        result(found)
    """)
    ran = site.run("kernels", env={"OPCACHE_STORE_TIMEOUT": "10"})
    assert ran.result == [None] * 4
    assert "waiting" not in ran.err


def test_a_torch_that_comes_onto_the_path_after_activate_describes_the_node(site):
    site.write("late/torch/__init__.py", "")
    site.write("late/torch/version.py", "__version__ = '2.6.0'\ncuda = None\nhip = '6.2'\n")
    site.script("""
        import opcache
        from opcache.loader.cache import current_cache
        sys.path[:] = [entry for entry in sys.path if not os.path.isdir(f"{entry}/torch")]
        opcache.activate()
        sys.path.append("late")
        import torch
        result(current_cache({})._node._amd)
    """)
    assert site.call("python", "job.py").result is True


def test_only_a_fetch_takes_a_lock(site):
    site.extension(3)
    site.record()
    with (site.folder / "job.py").open("a") as job:
        job.write("\nresult('opcache.host.node_lock' in sys.modules)")
    site.new_node()
    assert [site.run().result, site.run().result] == [True, False]
