from upwell_server.chat.model import ChatModel


class TritonPythonModel(ChatModel):
    """Messages in, a reply out, and the history kept under a session_id."""
