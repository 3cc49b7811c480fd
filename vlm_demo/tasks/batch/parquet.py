"""Parquet tables, a few rows at a time, with files embedded as Hugging Face datasets have them."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, time
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from vlm_demo.media.disk import open_binary
from vlm_demo.media.file import decoding
from vlm_demo.tasks.batch.cells import Written, column_key, text_of

IMAGE = {"_type": "Image"}
_ROWS_AT_ONCE = 32
_BUFFER_BYTES = 1 << 20  # or a whole column would be read at once


def parquet_records(path: Path, name: str, known: Collection[str]) -> Iterator[dict[str, Any]]:
    """In a `known` column, null is a blank cell, as in any other flat table."""
    import pyarrow.parquet as pq

    with decoding(name), open_binary(path, name) as file:
        table = pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        described = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        features = described.get("info", {}).get("features", {})
        classes = {
            column: dict(enumerate(feature["names"]))
            for column, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
        blanks = [column for column in table.schema_arrow.names if column_key(column) in known]
        for batch in table.iter_batches(_ROWS_AT_ONCE, use_threads=False):
            for record in map(_plain, batch.to_pylist()):
                record.pop("__index_level_0__", None)  # pandas's own
                record |= {key: names.get(record.get(key)) for key, names in classes.items()}
                yield record | {key: "" for key in blanks if record[key] is None}


def _plain(value: Any) -> Any:
    """As JSON would have it, apart from bytes."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, float | Decimal):
        return Written(text_of(value).removesuffix(".0")) if math.isfinite(value) else None
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return value if isinstance(value, str | int | bytes | None) else str(value)


def write_parquet(
    file: BinaryIO,
    columns: Sequence[str],
    rows: Callable[[], Iterable[Mapping[str, Any]]],
    features: Mapping[str, Any],
) -> None:
    """The columns with `features` hold the paths of files by their names, which are embedded."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    kinds: defaultdict[str, set[type]] = defaultdict(set)
    for row in rows():
        for name, value in row.items():
            is_huge = isinstance(value, int) and abs(value) > 2**53
            kinds[name].update([] if value is None else [str if is_huge else type(value)])
    plain: dict[tuple[type, ...], Any] = {(bool,): pa.bool_(), (int,): pa.int64()}
    plain[(float,)] = plain[float, int] = pa.float64()
    types = {n: plain.get(tuple(sorted(kinds[n], key=str)), pa.string()) for n in columns}
    embedded = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    types |= {
        n: pa.list_(embedded) if isinstance(f, list) else embedded for n, f in features.items()
    }
    described = {name: feature for name, feature in features.items() if feature in (IMAGE, [IMAGE])}
    schema = pa.schema(types, {"huggingface": json.dumps({"info": {"features": described}})})

    def cell(name: str, value: Any) -> Any:
        if name in features:
            files = [{"bytes": path.read_bytes(), "path": own} for own, path in value.items()]
            return files if isinstance(features[name], list) else next(iter(files), None)
        return text_of(value) if value is not None and types[name] == pa.string() else value

    cells = ({name: cell(name, row.get(name)) for name in types} for row in rows())
    with pq.ParquetWriter(file, schema) as writer:
        while some := list(islice(cells, _ROWS_AT_ONCE)):
            writer.write_table(pa.Table.from_pylist(some, schema))
