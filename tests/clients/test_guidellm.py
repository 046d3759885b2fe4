import json
import subprocess
import sys

REQUESTS, TOKENS = 4, 8


def test_every_request_of_a_benchmark_succeeds(server, tmp_path):
    options = {
        "backend": f"kind=openai_http,target={server.url},api_key={server.key}",
        # It would otherwise look for the model's name on the Hugging Face Hub.
        "tokenizer": f"kind=huggingface_auto,model={server.folder}",
        "data": f"kind=synthetic_text,prompt_tokens=32,output_tokens={TOKENS}",
        "profile": "kind=synchronous",
        "constraint": f"kind=max_requests,count={REQUESTS}",
        "output": "kind=json,path=report.json",
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    subprocess.run([sys.executable, "-m", "guidellm", "run", *flags], cwd=tmp_path, check=True, timeout=600)
    (requests,) = (
        each["requests"] for each in json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    )
    assert [each["output_tokens"] for each in requests["successful"]] == [TOKENS] * REQUESTS
    assert requests["errored"] == []
