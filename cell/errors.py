"""The error that users see as one line rather than as a traceback."""


class CellError(Exception):
    """A problem that whoever runs the cell can fix."""
