"""Reads the examples in the manual, so that tests can run them."""

import re


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
