"""Training, description and plotting of dictionaries."""
