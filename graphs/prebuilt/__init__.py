"""One file per prebuilt graph. Each reads as the list of its steps."""
