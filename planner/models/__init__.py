"""Plans all the linear layers of a model together."""
