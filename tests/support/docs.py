"""The examples in the manual, so that tests run them as they are written."""

import re

from tests.support.nats_server import ROOT


def code_block(page, containing):
    """The one fenced block of that page which has that text in it."""
    blocks = re.findall(r"^```\w*\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    [block] = [block for block in blocks if containing in block]
    return block
