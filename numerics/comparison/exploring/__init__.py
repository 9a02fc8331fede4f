"""`--explore`: from one harmless sample, the calls that break what is judged."""
