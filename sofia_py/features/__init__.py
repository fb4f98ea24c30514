"""From rows to features: preprocessing steps, distances, encoders and feature maps."""
