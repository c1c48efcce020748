"""Tells a team's own code from what else a checkout holds. GitHub's Linguist is the reference for what that is."""
