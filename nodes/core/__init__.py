"""The mechanisms that all nodes share."""
