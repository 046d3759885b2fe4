from typing import Any

from upwell_engine.errors import Unavailable
from upwell_server.engine_process.protocol import Describe
from upwell_server.triton.models import ImmediateModel
from upwell_server.triton.tensors import Inputs, Outputs, strings

PATIENCE_SECONDS = 3
"""Less than the gateway waits, so that it can tell a silent engine from a silent Triton."""


class TritonPythonModel(ImmediateModel):
    """The engine's description of itself."""

    def answer(self, inputs: Inputs, request: Any) -> Outputs:
        self.open_requests.refuse_if_draining()
        if stuck := self.heartbeat.stuck_models():
            raise Unavailable(f"the process of the model {stuck[0]} is stuck")
        # A probe must fail at once while the engine is down.
        return {
            "info": strings(
                [self.link.ask(Describe(), timeout=PATIENCE_SECONDS if self.link.connected else 0)]
            )
        }
