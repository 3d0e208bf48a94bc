"""What-if analysis: many plans for one workload, and what they say about the hardware."""
