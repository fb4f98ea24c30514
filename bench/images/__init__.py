"""Coates and Ng's (2011) experiments on images, and the speed of the pipeline."""
