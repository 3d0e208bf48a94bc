"""The planner's choices against measurements, on network links that are really slow."""
