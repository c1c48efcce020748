"""Reads documents from this machine, the Hub or a URL. Start reading at open.py."""
