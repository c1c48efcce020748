"""Conversations: chat templates, and the mask of what is trained."""
