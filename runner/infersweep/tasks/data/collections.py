"""Reads queries, documents and judgements: a BEIR folder, or a table grouped by query."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from infersweep.base.digests import digest
from infersweep.errors import InputError, listing
from infersweep.manifest import Dataset
from infersweep.tasks.data.formats import read_records
from infersweep.tasks.data.tables import Columns, Table, read_table, scores_of, selected, text_of

_CANDIDATES = 20
_QRELS = Columns([("query_id", "corpus_id")], ("score",), ("query_id", "corpus_id", "score"))
_GROUPED = Columns(
    [
        (query, document)
        for query in ("query", "question")
        for document in ("passage", "document", "doc", "text", "sentence")
    ],
    labels=("relevance", "relevant", "score", "label"),
)

Judgements = dict[str, float]
"""Each judged document's relevance to one query, by the document's id."""


@dataclass(frozen=True)
class Collection:
    queries: list[str]
    documents: dict[str, str]
    """By id, in an order that says nothing of relevance, since it is what breaks a tie."""
    listed: list[Judgements]
    """The documents that the data lists for each query."""
    is_judged: bool
    lists_candidates: bool = False
    notes: tuple[str, ...] = ()

    def candidates(self) -> list[list[str]]:
        """What a reranker gets: the listed documents, and else keyword matches added to those."""
        ids = list(self.documents)
        numbers = {id_: number for number, id_ in enumerate(ids)}
        chosen = [{numbers[id_] for id_ in own if id_ in numbers} for own in self.listed]
        if not self.lists_candidates:
            for own, matches in zip(chosen, self._keyword_matches(), strict=True):
                own.update([n for n in matches if n not in own][: max(0, _CANDIDATES - len(own))])
                own.update(matches[: _CANDIDATES // 2])  # so that no query has only relevant ones
        return [[ids[number] for number in sorted(own)] for own in chosen]

    def _keyword_matches(self) -> Iterator[list[int]]:
        from sklearn.feature_extraction.text import TfidfVectorizer

        words = TfidfVectorizer(sublinear_tf=True, token_pattern=r"\w+|\S")
        documents = words.fit_transform(self.documents.values())
        for query in words.transform(self.queries):
            scores = (documents @ query.T).toarray().ravel()
            yield np.argsort(-scores, kind="stable")[: 2 * _CANDIDATES].tolist()


def is_collection(dataset: Dataset | None) -> bool:
    """A table is one if it has a column of queries, each with several rows on average."""
    if not (dataset and dataset.path):
        return False
    if Path(dataset.path).is_dir():
        return True
    first, *_ = dataset.input_columns or ["query"]
    if "query" not in first.lower() and first.lower() != "question":
        return False
    try:
        read_table(dataset.replace(limit=1, seed=None, label_column="none"), _GROUPED)
    except InputError:  # it is some other table, and that one's reader says what is wrong
        return False
    rows = _whole(dataset.replace(label_column="none")).rows
    return 2 * len({row.texts[0] for row in rows}) <= len(rows)


def read_collection(dataset: Dataset) -> Collection:
    folder = Path(dataset.path or "")
    return _beir(folder, dataset) if folder.is_dir() else _grouped(dataset)


def _whole(dataset: Dataset) -> Table:
    return read_table(dataset.replace(limit=None), _GROUPED)


def _grouped(dataset: Dataset) -> Collection:
    table, ids, groups = _whole(dataset), dict[str, str](), dict[str, Judgements]()
    is_judged = table.rows[0].label is not None
    gains = scores_of(table.rows) if is_judged else [0] * len(table.rows)
    for number, (row, gain) in enumerate(zip(table.rows, gains, strict=True), 1):
        query, document = row.texts
        groups.setdefault(query, {})[ids.setdefault(document, f"row {number}")] = gain
    queries = selected(groups, dataset)
    listed = [groups[query] for query in queries]
    wanted = {id_ for own in listed for id_ in own}
    documents = _shuffled({id_: text for text, id_ in ids.items() if id_ in wanted})
    has_contrast = not is_judged or any(len(set(own.values())) > 1 for own in listed)
    return Collection(queries, documents, listed, is_judged, has_contrast, table.notes)


def _beir(folder: Path, dataset: Dataset) -> Collection:
    queries, judged = dict(_texts(folder, "queries")), dict[str, Judgements]()
    if qrels := _qrels_file(folder, dataset):
        rows = read_table(Dataset(path=str(qrels)), _QRELS).rows
        for row, gain in zip(rows, scores_of(rows), strict=True):
            query, document = map(str.strip, row.texts)
            if query not in queries:
                raise InputError(f"{row.place}: queries.jsonl has no query with the id {query!r}.")
            judged.setdefault(query, {})[document] = gain
    chosen = selected((id_ for id_ in queries if id_ in judged or not qrels), dataset)
    listed = [judged.get(id_, {}) for id_ in chosen]
    wanted, documents = {id_ for own in listed for id_ in own}, dict[str, str]()

    def others() -> Iterator[tuple[str, str]]:
        for id_, text in _texts(folder, "corpus"):
            if id_ in wanted:
                documents[id_] = text
            else:
                yield id_, text

    stream, room = others(), dataset.limit and max(0, dataset.limit - len(wanted))
    added = dict(selected(stream, dataset.replace(limit=room), may_be_empty=True))
    for _ in stream:  # judged documents may come after the limit
        pass
    missing = sorted(wanted - documents.keys())
    lacks = (
        f"{folder / 'corpus.jsonl'} lacks {len(missing)} judged documents: {listing(missing, 3)}."
    )
    if missing and not documents:
        raise InputError(f"{lacks} Check that the ids in {qrels} are those of the corpus.")
    is_judged = bool(qrels) and dataset.label_column != "none"
    texts, notes = [queries[id_] for id_ in chosen], (lacks,) * bool(missing)
    return Collection(texts, _shuffled(documents | added), listed, is_judged, notes=notes)


def _qrels_file(folder: Path, dataset: Dataset) -> Path | None:
    files = {file.stem: file for file in sorted(folder.glob("qrels/[!.]*.tsv"))}
    if dataset.split and dataset.split not in files and dataset.label_column != "none":
        raise InputError(
            f"{folder} has no qrels/{dataset.split}.tsv. It has: {listing(files) or 'none'}."
        )
    name = next((n for n in (dataset.split, "test", "dev", *files) if n in files), None)
    return files[name] if name else min(folder.glob("qrels.tsv"), default=None)


def _texts(folder: Path, name: str) -> Iterator[tuple[str, str]]:
    """Each record's id, and its title and text."""
    if not (file := folder / f"{name}.jsonl").exists():
        raise InputError(
            f"{folder} has no {file.name}. A folder of texts needs BEIR's layout: corpus.jsonl, "
            "queries.jsonl and qrels/test.tsv. For other data, name the table's file."
        )
    seen = set()
    for place, record in read_records(Dataset(path=str(file)), len, ()):
        if (id_ := record.get("_id", record.get("id"))) is None or record.get("text") is None:
            raise InputError(f"{place}: each record needs an _id and a text.")
        if (id_ := text_of(id_, place).strip()) in seen:
            raise InputError(f"{place}: the id {id_!r} is used twice. Give each record its own.")
        seen.add(id_)
        title, text = (text_of(part, place) for part in (record.get("title") or "", record["text"]))
        yield id_, f"{title} {text}".strip()


def _shuffled(documents: dict[str, str]) -> dict[str, str]:
    return dict(sorted(documents.items(), key=lambda item: digest(item[1])))
