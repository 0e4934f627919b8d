"""`moose init` and `moose join` set an organisation up, by the cards that organisations send each other."""
