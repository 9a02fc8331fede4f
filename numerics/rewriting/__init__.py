"""The casts that a policy's `apply` rules ask for."""
