"""Running a graph in a process of its own."""
