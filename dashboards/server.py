"""Starts Streamlit on the dashboard."""

import os
from pathlib import Path

from ..storage.home import Home
from ..streams.processes import python_module


def serve(home: Home, address: str, port: int, broker: str | None) -> None:
    """Become the Streamlit server; this does not return."""
    options = {
        "server.address": address,
        "server.port": port,
        "server.headless": "true",
        "server.fileWatcherType": "none",
        "browser.gatherUsageStats": "false",
        "browser.serverAddress": address,
        "client.toolbarMode": "minimal",
        "client.disableDataExport": "true",  # a table's own download would hand a note to a spreadsheet as a formula
        "client.showErrorLinks": "false",
        "runner.postScriptGC": "false",  # a full collection after each refresh would take most of the CPU
        "theme.base": "light",
        "theme.primaryColor": "#2b6cb0",
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    command = python_module("streamlit", "run", Path(__file__).with_name("app.py"), *flags)
    named = {"COBOTSTREAM_HOME": str(home.path)} | ({"COBOTSTREAM_BROKER": broker} if broker else {})
    os.execve(command[0], command, os.environ | named)
