"""Reads rows of text from a file, one at a time."""

import csv
import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from graphopt.errors import DataError

LONGEST_ROW = 2**24  # characters
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\0"  # no line holds it
_TITLE_LINES = 50  # that may stand above a header
_COLUMNS = ("text", "text_pair", "label", "target")
_OPENING, _COMMA, _NEWLINE = re.compile(r"\s*\[\s*"), re.compile(r"\s*,\s*"), "\n"
_PIECE = 2**16  # characters of an array that are read at a time
_BINARY = (".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".arrow", ".gz", ".zip")


class Row(NamedTuple):
    place: str  # for messages
    text: str
    text_pair: str | None = None
    label: Any = None
    target: Any = None  # what an encoder-decoder model is to write


class _Header(NamedTuple):
    line: int
    names: list[str]
    separator: str

    @property
    def weight(self) -> tuple[int, int]:
        return sum(name in _COLUMNS for name in self.names), sum(map(bool, self.names))


def read_rows(path: Path) -> Iterator[Row]:
    """Empty rows are skipped."""
    if path.suffix.lower() in _BINARY:
        raise DataError(f"{path} is not a text file; save its rows as CSV UTF-8 or as JSON Lines")
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            rows = _rows(path, file)
            if (first := next(rows, None)) is None:
                raise DataError(f"{path} has no rows")
            yield from itertools.chain([first], rows)
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error


def _rows(path: Path, file: TextIO) -> Iterator[Row]:
    """The suffix gives the format. Any other is plain text, unless it starts as JSON Lines or as a table does."""
    suffix, start = path.suffix.lower(), file.buffer.peek().removeprefix(b"\xef\xbb\xbf").lstrip()  # type: ignore[attr-defined]
    is_json = suffix in (".jsonl", ".ndjson", ".json")
    if is_json and start.startswith(b"["):
        return _array_rows(path, file)
    lines = _lines(path, file)
    head = list(itertools.islice(lines, _TITLE_LINES))
    lines, header = itertools.chain(head, lines), None if is_json else _find_header(head, suffix)
    if suffix in (".csv", ".tsv") and not header and any(map(str.strip, head)):
        raise DataError(f"{path} has no column named text; add a header such as text,label")
    if header and (suffix in (".csv", ".tsv") or header.weight[0] > 1 or (header.line, header.separator) == (1, "\t")):
        return _table_rows(path, itertools.islice(lines, header.line, None), header)
    filled = ((f"{path}, line {number}", line) for number, line in enumerate(lines, 1) if line.strip())
    if is_json or (start.startswith(b'{"') and b'"text"' in start.lower().partition(b"\n")[0]):
        return (_row(place, _parse(place, line)) for place, line in filled)
    return (Row(place, line.removesuffix("\n")) for place, line in filled)


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_ROW + 1), ""), 1):
        if len(line) > LONGEST_ROW:
            raise DataError(f"{path}, line {number}: longer than the limit of {LONGEST_ROW} characters")
        _check_text(f"{path}, line {number}", line)
        yield line.removeprefix("\ufeff")  # where files have been joined


def _check_text(place: str, text: str) -> None:
    if "\0" in text or not _is_whole(text):
        fault = "holds a zero byte, so it is not" if "\0" in text else "not"
        raise DataError(f"{place}: {fault} UTF-8 text; save the file as UTF-8 (in Excel, CSV UTF-8)")


def _is_whole(text: str) -> bool:
    """Whether it holds no stray byte, and no half of a character."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def _parse(place: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f'{place}: not JSON ({error}); write one object a line, such as {{"text": "..."}}') from error


def _array_rows(path: Path, file: TextIO) -> Iterator[Row]:
    """Item by item, as an array may be larger than memory and all on one line."""
    text, at, line, number, decode = "", 0, 1, 1, json.JSONDecoder().raw_decode
    while True:
        gap = (_COMMA if number > 1 else _OPENING).match(text, at)
        start = gap.end() if gap else at
        place = f"{path}, line {line + text.count(_NEWLINE, at, start)}, item {number}"
        try:
            record, end = decode(text if gap else "", start)
        except (ValueError, RecursionError) as error:
            if len(text) - at <= LONGEST_ROW and (more := file.read(max(len(text) - at, _PIECE))):
                text, at = text[at:] + more, 0
                continue
            if text[start:].strip() == "]":
                return
            raise DataError(f"{place}: not JSON, or over {LONGEST_ROW} characters; it must be one array") from error
        _check_text(place, text[start:end])
        yield _row(place, record)
        at, line, number = end, line + text.count(_NEWLINE, at, end), number + 1


def _find_header(lines: list[str], suffix: str) -> _Header | None:
    """The first line that names a text column, unless the next does so better, which makes the first a title."""
    csv.field_size_limit(LONGEST_ROW)
    separators = sorted(_SEPARATORS, key=lambda mark: (mark == "\t") == (suffix == ".csv"))
    found = None
    for number, line in enumerate(lines, 1):
        readings = (_Header(number, _names(next(_reader([line], mark, False), [])), mark) for mark in separators)
        header = max((x for x in readings if "text" in x.names), key=lambda x: x.weight, default=None)
        if header and (not found or header.weight > found.weight):
            found = header
        elif found and line.strip(_SEPARATORS + " \n"):
            break
    return found._replace(separator=_NO_SEPARATOR) if found and len(found.names) == 1 else found


def _reader(lines: Iterable[str], separator: str, strict: bool = True) -> Any:
    return csv.reader(lines, delimiter=separator, strict=strict, skipinitialspace=True)


def _table_rows(path: Path, lines: Iterator[str], header: _Header) -> Iterator[Row]:
    _check_unique(f"{path}, line {header.line}", names := header.names)
    reader, line = _reader(lines, header.separator), header.line + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise DataError(
                    f"{path}, line {line}: {len(cells)} cells under {len(names)} headings; "
                    f"put a text that holds {header.separator!r} in quotes"
                )
            is_header_again = len(cells) > 1 and cells[0].casefold().strip() == names[0] and _names(cells) == names
            if any(cell.strip() for cell in cells) and not is_header_again:
                yield _row(f"{path}, line {line}", {name: cell for name, cell in zip(names, cells) if name in _COLUMNS})
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}, line {line}: {error}; check the quotes") from error


@functools.lru_cache(1024)
def _name(heading: str) -> str:
    return "_".join(heading.lower().replace("-", " ").split())


def _names(headings: Iterable[str]) -> list[str]:
    return [_name(heading[:100]) for heading in headings]


def _check_unique(place: str, names: list[str]) -> None:
    if twice := [name for name in _COLUMNS if names.count(name) > 1]:
        raise DataError(f"{place}: {twice[0]} stands twice; keep one")


def _row(place: str, record: Any) -> Row:
    if isinstance(record, str):
        record = {"text": record}
    if not isinstance(record, Mapping):
        raise DataError(f'{place}: a row is an object such as {{"text": "..."}}, not {json.dumps(record)[:40]}')
    fields = dict(zip(names := _names(record), record.values()))
    if len(fields) < len(names):
        _check_unique(place, names)
    text, pair, label, target = map(fields.get, _COLUMNS)
    text, pair = (
        str(x) if type(x) in (int, float) and x == x else x for x in (text, pair)
    )  # a cell that held a number
    if not isinstance(text, str) or not isinstance(pair, str | None):
        raise DataError(f"{place}: text must be there, and it and text_pair must be strings; the row has {names}")
    if not _is_whole(f"{text}{pair}{target}"):
        raise DataError(f"{place}: holds half of a character, written as \\ud800 to \\udfff; remove it")
    return Row(place, text, pair or None, None if str(label).strip().lower() in ("", "nan") else label, target)
