"""The images' entry point: the `upwell` command, with `serve` set up for a container.

Our flags go before the caller's, so that the caller's win.
"""

import os
import shlex
import shutil
import sys

# A call that does not stream cannot reach a model that does.
CLOUD_MODEL = "llm_unary"
SAGEMAKER_CALL = "SAGEMAKER_TRITON_INFERENCE_TYPE"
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
    # NVIDIA's image has one on the path, which is newer than the bundled one.
    if tritonserver := shutil.which("tritonserver", path=environment.get("PATH")):
        flags.insert(0, f"--tritonserver={tritonserver}")
    match environment.get("UPWELL_CLOUD", ""):
        case "":
            # Triton's HTTP and gRPC ports ask for no key, so they stay shut even if the gateway has none.
            ours = [] if _has(flags, "--host") else ["--host=0.0.0.0", "--triton-host=127.0.0.1"]
        case "sagemaker":
            environment.setdefault(
                "SAGEMAKER_TRITON_DEFAULT_MODEL_NAME", _sagemaker_model(flags, environment)
            )
            if not model and not given:
                model = SAGEMAKER_MODEL_FOLDER
            # SageMaker kills a container 30 seconds after it asks it to stop.
            ours = ["--drain-timeout=20", *_for_triton("--allow-sagemaker=true")]
        case "vertex":
            _require_vertex_settings(environment)
            ours = _for_triton("--allow-vertex-ai=true", f"--vertex-ai-default-model={CLOUD_MODEL}")
        case other:
            sys.exit(f"upwell: $UPWELL_CLOUD must be sagemaker or vertex, not {other!r}")
    return [*ours, *flags, *([model] if model else [])]


def _has(flags: list[str], name: str) -> bool:
    return any(flag.partition("=")[0] == name for flag in flags)


def _sagemaker_model(flags: list[str], environment: dict[str, str]) -> str:
    # Triton would start all the same, and then fail or misread every request.
    kind = environment.get(SAGEMAKER_CALL, "infer")
    if kind not in ("infer", "generate", "generate_stream"):
        sys.exit(f"upwell: ${SAGEMAKER_CALL} must be infer, generate or generate_stream, not {kind!r}")
    if kind != "infer" and not _has(flags, "--tritonserver"):
        sys.exit(f"upwell: {SAGEMAKER_CALL}={kind} needs Triton 25.03 or later, which the GPU image has")
    return "llm" if kind == "generate_stream" else CLOUD_MODEL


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
