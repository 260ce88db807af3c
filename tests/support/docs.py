"""The examples in the manual, so that tests run them as they are written."""

import re

from tests.support.nats_server import ROOT


def code_blocks(page, language=r"\w*"):
    """The fenced blocks of that page, in order."""
    text = (ROOT / page).read_text("utf-8")
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return [block for named, block in fenced if re.fullmatch(language, named)]


def code_block(page, containing, language=r"\w*"):
    """The one fenced block of that page which has that text in it."""
    [block] = [block for block in code_blocks(page, language) if containing in block]
    return block
