"""Deploying a model to a cluster, and predicting with a model that is deployed."""
