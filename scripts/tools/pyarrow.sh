# shellcheck shell=bash
# pyarrow, as a second independent reader of Parquet files.

once pyarrow python_package "$TOOLS/pyarrow" pyarrow==26.0.1
