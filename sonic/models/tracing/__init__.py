"""Runs of a model on example inputs. They check results and guide speed, and prove nothing."""
