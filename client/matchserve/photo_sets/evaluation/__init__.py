"""Scores a model on pairs with known cameras, for `matchserve eval`."""
