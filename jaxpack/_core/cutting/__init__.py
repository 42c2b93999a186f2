"""Which rows go in which micro-batch. Every rank works it out alone, so nothing here is random."""
