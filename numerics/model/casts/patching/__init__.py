"""`patch`: a policy's `apply` rules inside the user's own module, with no graph."""
