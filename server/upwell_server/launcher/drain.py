from upwell_server.control import CUT_SHORT

__all__ = ["CUT_SHORT"]
