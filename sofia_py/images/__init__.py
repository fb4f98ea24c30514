"""The image pipeline: compute patch descriptors, encode them with a model, and pool the codes over regions."""
