"""Arrow tables as bytes."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from lanes.names import FORMULA


def arrow_bytes(table: Any) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)
    return bytes(sink.getvalue())


def csv_bytes(table: Any, *, header: bool = True) -> bytes:
    """Write CSV in which no text is a spreadsheet formula."""
    columns = [pc.replace_substring_regex(c, FORMULA, r"'\1") if c.type == pa.string() else c for c in table.columns]
    sink = pa.BufferOutputStream()
    options = pyarrow.csv.WriteOptions(include_header=header, quoting_header="none")
    pyarrow.csv.write_csv(pa.table(columns, table.column_names), sink, options)
    return bytes(sink.getvalue())
