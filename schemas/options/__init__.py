"""Each graph's options, with their defaults and documentation."""
