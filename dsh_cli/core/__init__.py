"""Sessions, the agent loop and the interfaces that plugins implement. Of dsh, this package imports only `util`."""
