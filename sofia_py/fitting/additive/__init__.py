"""The additive component: a generalised additive model (GAM) on binned columns and their feature crosses."""
