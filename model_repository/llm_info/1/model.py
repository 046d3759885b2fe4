from typing import Any

from upwell_server.engine_process.protocol import Describe
from upwell_server.triton.models import ImmediateModel
from upwell_server.triton.tensors import Inputs, Outputs, strings


class TritonPythonModel(ImmediateModel):
    """The engine's description of itself."""

    def answer(self, inputs: Inputs, request: Any) -> Outputs:
        # A probe must fail at once while the engine is down. Asking is still what restarts it.
        return {"info": strings([self.link.ask(Describe(), timeout=5 if self.link.connected else 0)])}
