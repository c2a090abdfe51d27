"""A job's kernels, from real MinIO, in a few requests."""

import pytest
from harness import launching

JOB = """
    from own_kernels import marked
    marks = range(int(os.environ["MARKS"]))[:: int(os.environ.get("STEP", 1))]
    right = [str(1000 + mark) in marked[(1,)](x.int(), 1000 + mark).asm["ttir"] for mark in marks]
"""


def kernel_downloads(s3):
    return [path for path in s3.downloads() if "/triton-kernel/" in path]


@pytest.mark.slow
def test_a_recorded_jobs_kernels_come_in_one_download_and_a_damaged_bundle_does_no_harm(site, on, s3, bare):
    site.use_store(s3.url())
    site.script(launching(JOB, "right"))
    site.opcache("keygen", "key")
    site.env.update(on("9.0", MARKS="20", OPCACHE_TRUSTED_KEYS="key.pub"))
    site.record("--sign-key", "key")

    def fresh_job(**env):
        site.new_node()
        s3.requests.clear()
        assert site.run(under=bare, env=env).result == [True] * 20

    fresh_job()
    assert kernel_downloads(s3) == []
    assert len(s3.requests) < 12
    fresh_job(STEP="-1")
    assert len(kernel_downloads(s3)) < 8

    (bundle,) = [key for key in s3.paths() if "/bundle/" in key]
    s3.client.put_object(Bucket=s3.name, Key=bundle, Body=b"damaged")
    fresh_job()
    assert len(kernel_downloads(s3)) == 20
    site.record("--sign-key", "key")
    site.opcache("verify")


@pytest.mark.slow
def test_jobs_bundle_the_kernels_that_they_publish(site, on, s3):
    site.use_store(s3.url())
    site.script(launching(JOB, "right"))
    site.env.update(on("9.0", MARKS="33"))
    site.run("missing")
    site.new_node()
    s3.requests.clear()
    assert site.run().result == [True] * 33
    assert len(kernel_downloads(s3)) <= 3
