# Your own text, JSON, CSV or Parquet: data=text data.path=FILE, FOLDER or 'GLOB'.
source: text
