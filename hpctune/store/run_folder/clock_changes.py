"""When a node's clocks were changed."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from hpctune.store.run_folder.reader import NodeFiles


def clock_changes_before(
    files: NodeFiles, origin_unix_s: float, time_s: NDArray[np.float64]
) -> NDArray[np.intp]:
    """How many times any rank's setting had changed by each of these ascending times."""
    counts = np.zeros(len(time_s), np.intp)
    for path in files.timeline:
        table = pq.ParquetFile(pa.BufferReader(path.read_bytes())).read(use_threads=False)
        if not table.num_rows:
            continue
        row_s = table["time"].to_numpy().view(np.int64) / 1e6 - origin_unix_s
        ranks = table["rank"].to_numpy()
        order = np.lexsort((row_s, ranks))
        differs = np.zeros(len(order) - 1, bool)
        for name in table.column_names:
            if name.endswith("_mhz"):
                differs |= np.diff(np.nan_to_num(table[name].to_numpy())[order]) != 0
        changed_s = row_s[order[1:]][differs & (np.diff(ranks[order]) == 0)]
        counts += np.searchsorted(np.sort(changed_s), time_s, side="right")
    return counts
