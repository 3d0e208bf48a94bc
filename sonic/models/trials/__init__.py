"""What running or tracing a copy of a model shows."""
