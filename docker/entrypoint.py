"""The images' entry point: the `upwell` command, with `serve` set up for a container.

Our flags go before the caller's, so that the caller's win.
"""

import os
import shlex
import shutil
import sys

EVERY_ADDRESS = "0.0.0.0"
# Neither cloud's listener can call a model that streams.
CLOUD_MODEL = "llm_unary"
SAGEMAKER_MODEL_FOLDER = "/opt/ml/model"


def serve_arguments(given: list[str], environment: dict[str, str]) -> list[str]:
    """Also sets, in `environment`, what Triton reads from there."""
    model = environment.get("UPWELL_MODEL")
    try:
        flags = shlex.split(environment.get("UPWELL_FLAGS", "")) + given
    except ValueError as error:
        sys.exit(f"upwell: cannot split $UPWELL_FLAGS into words: {error}")
    # Seeing this, Triton would open its Vertex AI port unasked, and close the two that Upwell needs.
    environment.pop("AIP_MODE", None)
    match environment.get("UPWELL_CLOUD", ""):
        case "":
            ours = _network_flags(flags)
        case "sagemaker":
            environment.setdefault("SAGEMAKER_TRITON_DEFAULT_MODEL_NAME", CLOUD_MODEL)
            if not model and not given:
                model = SAGEMAKER_MODEL_FOLDER
            # SageMaker kills a container 30 seconds after it asks it to stop.
            ours = ["--drain-timeout=20", *_for_triton("--allow-sagemaker=true")]
        case "vertex":
            _require_vertex_settings(environment)
            ours = _for_triton("--allow-vertex-ai=true", f"--vertex-ai-default-model={CLOUD_MODEL}")
        case other:
            sys.exit(f"upwell: $UPWELL_CLOUD must be sagemaker or vertex, not {other!r}")
    # NVIDIA's image has one on the path, which is newer than the bundled one.
    if tritonserver := shutil.which("tritonserver", path=environment.get("PATH")):
        ours.append(f"--tritonserver={tritonserver}")
    return [*ours, *flags, *([model] if model else [])]


def _network_flags(flags: list[str]) -> list[str]:
    """Opens the gateway and the metrics. Triton's HTTP and gRPC ports ask for no key, so they stay shut."""
    if any(flag.partition("=")[0] == "--host" for flag in flags):
        return []
    return [f"--host={EVERY_ADDRESS}", *_for_triton("--http-address=127.0.0.1", "--grpc-address=127.0.0.1")]


def _for_triton(*flags: str) -> list[str]:
    return [f"--triton-arg={flag}" for flag in flags]


def _require_vertex_settings(environment: dict[str, str]) -> None:
    # Triton would notice these only after it had loaded the model.
    for name in ("AIP_PREDICT_ROUTE", "AIP_HEALTH_ROUTE"):
        if not environment.get(name):
            sys.exit(f"upwell: UPWELL_CLOUD=vertex needs ${name}, which Vertex AI sets")
    if environment.get("AIP_STORAGE_URI") and not environment.get("UPWELL_MODEL"):
        sys.exit(
            "upwell: cannot load a model from Cloud Storage ($AIP_STORAGE_URI); "
            "set $UPWELL_MODEL to a Hugging Face name or a folder in the image"
        )


if __name__ == "__main__":
    arguments, environment = sys.argv[1:], dict(os.environ)
    if arguments[:1] == ["serve"]:
        arguments = ["serve", *serve_arguments(arguments[1:], environment)]
    os.execve(sys.executable, [sys.executable, "-P", "-m", "upwell_server", *arguments], environment)
