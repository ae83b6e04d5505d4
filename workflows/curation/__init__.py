"""The curator: it cuts the archive into episodes, scores predictions, raises alerts, compacts and prunes."""
