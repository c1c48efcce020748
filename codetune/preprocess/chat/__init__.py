"""Conversations: the template that lays them out, the mask of what is trained, and cleaning of answers."""
