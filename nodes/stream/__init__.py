"""From each source's rows to one rank's share of the stream."""
