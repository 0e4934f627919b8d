"""This package reads tables as people and spreadsheets save them. What is ambiguous is refused, and not guessed."""
