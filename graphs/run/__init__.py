"""The loader, and where it stands."""
