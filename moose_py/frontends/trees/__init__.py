"""Forests of decision trees on shares, whichever format they were read from."""
