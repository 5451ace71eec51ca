"""Read the dataset's row groups through Petastorm. The rest of the batch loader is unchanged."""

import warnings
from pathlib import Path

import pyarrow as pa
from petastorm import make_batch_reader

from chronorec.events.dataset.reader import RowGroups
from chronorec.events.storage.paths import StoragePath

warnings.filterwarnings("ignore", category=FutureWarning, module="petastorm")  # its deprecated pyarrow calls


class PetastormRowGroups(RowGroups):
    def read_table(self, path: StoragePath, group_index: int, group_count: int) -> pa.Table:
        # Petastorm cannot seek, but with as many shards as row groups, each shard is one row group.
        url = f"file://{path.absolute()}" if isinstance(path, Path) else str(path)
        with make_batch_reader(
            url, reader_pool_type="dummy", shuffle_row_groups=False, cur_shard=group_index, shard_count=group_count
        ) as reader:
            return pa.concat_tables(pa.table(batch._asdict()) for batch in reader)
