"""The nodes of graphs.multimodal alone."""
