"""Everything that runs a model: backends, candidates, simulations and recordings."""
