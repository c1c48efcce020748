"""Where documents come from: this machine, the Hub or a URL."""
