# Anything that `datasets` streams: data=hub data.path=OWNER/NAME, or local Parquet files.
source: hub
