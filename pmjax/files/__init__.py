"""Readers of games, logs and Python modules. Invalid input raises an `InputError` that names the file and the cause."""
