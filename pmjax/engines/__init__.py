"""Engines: they take the graphs of one run and execute many runs on a device."""
