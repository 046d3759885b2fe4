"""The `upwell` command, and all that runs beside Triton Server. Nothing here is a public Python API."""
