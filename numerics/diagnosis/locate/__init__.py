"""Finding the ops at which an error enters, and why."""
