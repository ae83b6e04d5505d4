"""Records in motion: topics, processors, the arbiter, Faust agents, the archiver and clients."""
