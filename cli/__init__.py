"""The `cobotstream` command."""
