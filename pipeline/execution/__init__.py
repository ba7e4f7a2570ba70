"""Running configs: building their models and carrying out their checks, in this process or on a cluster."""
