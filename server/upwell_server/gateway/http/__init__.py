"""The HTTP server: connections, middleware and routes."""
