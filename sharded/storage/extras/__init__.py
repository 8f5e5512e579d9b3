"""The formats that optional libraries decode for us: TIFF and Parquet."""
