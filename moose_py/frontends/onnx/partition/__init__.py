"""The division of a model between the client, who works in the clear, and the parties, who work on shares."""
