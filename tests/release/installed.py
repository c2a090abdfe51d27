"""The released commits, as ci/release has installed them."""

import re

from harness import ROOT, tool

RELEASES = re.search(r"^commits=\((.*)\)$", (ROOT / "ci/release").read_text(), re.MULTILINE)[1].split()


def release_folder(commit=RELEASES[-1]):
    """Return the folder that holds the release's `opcache` package. On PYTHONPATH, it outranks the checkout."""
    return tool(f"opcache-{commit}")
