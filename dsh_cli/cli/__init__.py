"""The `dsh` commands, which parse flags and delegate the work to the API."""
