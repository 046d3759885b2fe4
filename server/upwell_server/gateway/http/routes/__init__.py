"""Upwell's own routes. Other servers' APIs are in `upwell_server.apis`."""
