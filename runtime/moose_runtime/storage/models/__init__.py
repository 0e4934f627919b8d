"""This package keeps one party's part of the deployed models: their versions, and which of them is live."""
