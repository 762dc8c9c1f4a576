"""Reads CoNLL and CoNLL-U: one word per line, and an empty line after each sentence."""

import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path

from infersweep.errors import InputError, listing
from infersweep.tasks.data.formats import read_lines
from infersweep.tasks.data.tables import TableRow

_LAYOUT_SENTENCES = 100
_CONLL_U_COLUMNS = 10
_NUMBER = re.compile(r"\d+([-.]\d+)?")  # CoNLL-U numbers a contraction 1-2, and a gap 1.1
_COMMENT = re.compile(r"#\s*\w[\w. ]*\s=(\s|$)|# new(doc|par)$|#\s+https?://")
_ENDS_IN_TAG = re.compile(r'(^|[,;|/])"?(O|[BIES]-\w+)"?$')
_IN_MISC = re.compile(r"(?:^|\|)(?:ner?|name|ner_tag|named_?entity)=([^|]+)", re.IGNORECASE)


def read_conll(path: Path, label_column: str | None, kinds: Collection[str]) -> Iterator[TableRow]:
    """Yields a row per sentence. `kinds` are the entity types, which identify the tag column."""
    sentences = _sentences(path)
    head = list(islice(sentences, _LAYOUT_SENTENCES))
    lines = [fields for sentence in head for fields in sentence.values()]
    width, word = max(map(len, lines), default=0), 0
    while lines and all(line[word + 1 :] and _NUMBER.fullmatch(line[word]) for line in lines):
        word += 1  # skips the index columns that come before the words
    if width == word + 1 and all(_ENDS_IN_TAG.search(line[word]) for line in lines):
        raise InputError(
            f"{path}, line {min(head[0])}: it needs a word, then a space or a tab, then a tag."
        )
    tag = None
    if label_column != "none" and width > word + 1:
        tag = _tag_column(path, lines, range(word + 1, width), label_column, kinds)
    in_misc = (word, width, tag) == (1, _CONLL_U_COLUMNS, -1)
    if in_misc and not any(_IN_MISC.search(line[-1]) for line in lines):
        raise InputError(
            f"{path} is CoNLL-U, and its last column has no tags such as NER=B-PER. Name their "
            "column by its number, as in dataset.label_column=4, or score by agreement with the "
            "baseline: dataset.label_column=none."
        )
    needed = word + 1 if tag is None else max(tag, word + 1) + 1
    for sentence in chain(head, sentences):
        for number, fields in sentence.items():
            if len(fields) < needed or (word and not _NUMBER.fullmatch(fields[0])):
                parts = "a number, " * bool(word) + "a word, a space and a tag"
                raise InputError(f"{path}, line {number}: it needs {parts}.")
        tokens = [fields for fields in sentence.values() if not word or fields[0].isdigit()]
        tags = None if tag is None else [fields[tag] for fields in tokens]
        if tags and in_misc:
            tags = [found[1] if (found := _IN_MISC.search(misc)) else "O" for misc in tags]
        yield TableRow(f"{path}, line {min(sentence)}", ([token[word] for token in tokens],), tags)


def _sentences(path: Path) -> Iterator[dict[int, list[str]]]:
    """Yields each sentence as a map from line numbers to fields."""
    sentence: dict[int, list[str]] = {}
    for number, whole in enumerate(chain(read_lines(path), [""]), 1):
        line = whole.strip(" \t\n")
        fields = re.split(r" *\t[ \t]*" if "\t" in line else " +", line)
        if fields[0] in ("", "-DOCSTART-"):
            if sentence:
                yield sentence
            sentence = {}
        elif sentence or not _COMMENT.match(line):
            sentence[number] = fields


def _tag_column(
    path: Path, lines: list[list[str]], columns: range, given: str | None, kinds: Collection[str]
) -> int:
    """The column that the user named, else the one with entity tags, else -1 for the last."""
    if given and given.isdigit():
        if int(given) - 1 not in columns:
            numbers = listing(column + 1 for column in columns)
            raise InputError(f"{path} has no tags in column {given}. Choose from: {numbers}.")
        return int(given) - 1
    tags = {f"{place}-{kind}".casefold() for place in "BIS" for kind in kinds}
    found = [c for c in columns if any(line[c:] and line[c].casefold() in tags for line in lines)]
    if len(found) > 1:
        raise InputError(
            f"{path} has entity tags in the columns {listing(column + 1 for column in found)}. "
            f"Name the one to score by, as in dataset.label_column={found[0] + 1}."
        )
    return found[0] if found and found[0] != columns[-1] else -1
