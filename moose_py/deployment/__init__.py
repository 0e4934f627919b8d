"""This package deploys a model to a cluster, and predicts with a model that is deployed."""
