"""The documents of a data file."""

from __future__ import annotations

from typing import Any, Iterator

from .records import RecordFile, field, keys_of


class CorpusFile(RecordFile):
    """Iterates over documents. In plain text, `document` says whether one is a line, a paragraph or the file."""

    def __init__(self, path: str, text_field: str = "text", encoding: str = "auto", document: str = "line") -> None:
        super().__init__(path, [text_field], encoding, document)
        self._text_field = text_field

    def __iter__(self) -> Iterator[str]:
        return filter(None, self.read(self.document_of))

    def document_of(self, record: Any) -> str:
        wanted = self._text_field
        value = record if isinstance(record, str) else field(record, wanted)
        if value is None and wanted not in record:
            raise ValueError(
                f'it has no "{wanted}" key, only {keys_of(record)}. '
                "Name the right one with `init --text-field`, or as text_field in the config"
            )
        return self.text(value, wanted)


def check_corpus(path: str, text_field: str = "text", encoding: str = "auto") -> None:
    """Refuse a file that yields no document, reading only its start."""
    corpus = CorpusFile(path, text_field, encoding)
    corpus.check(corpus.document_of)
