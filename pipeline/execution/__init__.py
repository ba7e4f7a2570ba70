"""Running configs: building their models and running their checks, in this process or on a Dask cluster."""
