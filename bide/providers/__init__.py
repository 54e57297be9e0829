"""One adapter per wire API."""
