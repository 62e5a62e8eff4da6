"""From options and steps to nodes. `assembly.py` calls the rest."""
