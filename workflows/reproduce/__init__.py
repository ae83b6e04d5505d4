"""Each paper's experiments, run again on the simulated cell."""
