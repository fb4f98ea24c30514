"""The speed of each feature, through each interface and at three sizes, relative to the fastest installed peer."""
