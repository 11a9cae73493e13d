"""Makes rows on the host, with made-up page ids, for a table to adopt."""

from typing import Annotated, Any, cast

import numpy as np

from jaxpaged.cache.packing import arrange
from jaxpaged.cache.spec import KVSpec
from jaxpaged.cache.table.group import Packing, TableRows
from pallas_kernels.ragged import NOWHERE


def only_pages(row: TableRows, logical: np.ndarray) -> TableRows:
    """Returns a row with these pages of its sequence. If they do not fit, it is wider."""
    missing = max(len(row.logical) - len(logical), 0)
    listed: Any = np.pad(np.asarray(logical, np.int32), (0, missing), constant_values=NOWHERE)
    return row._replace(pages=listed, logical=listed, size=np.int32(len(logical)))  # type: ignore[arg-type]


def packed_row(
    spec: KVSpec,
    page_size: int,
    row: TableRows,
    kept: Annotated[np.ndarray, "layers kv_heads"],
    compressed_at: int,
    length: int,
    rope_offset: int,
) -> TableRows:
    """Returns the row of a sequence that kept these tokens and grew to ``length``."""
    new: Any = arrange(spec, cast(Any, kept), np.int32(compressed_at), page_size)
    first, end = -(-compressed_at // page_size) - int(new.pages), -(-length // page_size)
    numbers: Any = np.int32([compressed_at, rope_offset])
    packing = Packing(numbers[0], new.packed, new.vacant, rope_offset=numbers[1])
    return only_pages(row, np.arange(first, end))._replace(packing=packing)
