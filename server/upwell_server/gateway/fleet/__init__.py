"""Where a request goes: to which variant, and to which of its replicas."""
