"""Put a pull request's run on GitHub. Needs only the standard library, so a posting job installs nothing."""
