"""A minimal OpenAI-style server: `completions_server.py PORT [MOST_TOKENS]`."""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(json.dumps({"data": [{"id": "only"}]}))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert (self.path, request["model"]) == ("/v1/completions", "only")
        assert [request[key] for key in ("temperature", "top_k", "top_p", "ignore_eos")] == [
            0.7,
            50,
            0.9,
            True,
        ]
        count = min([request["max_tokens"], *map(int, sys.argv[2:])])
        usage = {"prompt_tokens": len(request["prompt"]), "completion_tokens": count}
        events = [{"choices": [{"text": "x"}], "usage": None}] * count + [{"choices": [], "usage": usage}]
        self.reply("".join(f"data: {event}\r\n\r\n" for event in [*map(json.dumps, events), "[DONE]"]))

    def reply(self, body):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body.encode())


ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
