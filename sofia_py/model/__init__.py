"""The model that every tool shares: concatenated feature maps, followed by an optional linear head."""
