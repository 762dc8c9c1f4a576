"""Advises a dataset.labels that serves the whole file, ready to be pasted into a shell."""

import json
import re
import shlex
from collections.abc import Mapping

MOST_ADVISED = 30
"""Labels in one message."""


def label_map(pairs: Mapping[str, object]) -> str:
    def written(text: str) -> str:
        is_plain = re.fullmatch(r"[\w.+-]+( [\w.+-]+)*", text)
        return text if is_plain else json.dumps(text, ensure_ascii=False)

    body = ", ".join(f"{written(old)}: {written(str(new))}" for old, new in pairs.items())
    return shlex.quote(f"dataset.labels={{{body}}}")
