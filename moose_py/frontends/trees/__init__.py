"""Decision trees, and the files of the libraries that train them."""
