"""What the console and the monitor share: guards, page furniture, the API router, the server."""
