"""What outlives a run: the Parquet archive, its SQL views, plain tables and the model store."""
