"""`upwell chat`."""

import os
import re
import shlex
import sys
import time
import uuid
from contextlib import closing, suppress
from typing import Annotated, Any

import typer

from upwell_client import Client, Completion, UpwellError
from upwell_client.images import file_bytes
from upwell_client.protocol import DEFAULT_URL
from upwell_server.cli.generate import (
    CONNECT_SECONDS,
    ImageFiles,
    LoraName,
    Model,
    Url,
    chosen_llm,
    connected,
    sampling_flag,
)

HELP = """\
/history      show what the model remembers
/reset        forget the turns, and keep the system message
/system TEXT  set the system message, from the next turn on
/image PATH   show the model this image with the next message
/exit         leave; Ctrl-D does too
End a line with \\ to go on in the next. Ctrl-C stops a reply."""
ENDINGS = {"length": "cut at the token limit", "content_filter": "ended by the output guard"}
FALLBACK_SAMPLING = {"temperature": 0.7, "top_p": 0.9}

# A model's text must not move the cursor or retitle the window.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_COMMAND = re.compile(r"(/[a-z]+)(?:\s+(.*))?", re.DOTALL)


def command(
    url: Url = DEFAULT_URL,
    model: Model = None,
    lora_name: LoraName = None,
    images: ImageFiles = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    session: Annotated[
        str | None, typer.Option(help="Go on with the conversation of this id, and keep it on leaving.")
    ] = None,
    max_tokens: Annotated[int | None, sampling_flag("Most tokens in a reply. Default: no limit.")] = None,
    temperature: Annotated[float | None, sampling_flag("0 is greedy. Default: the model's, or 0.7.")] = None,
    top_p: Annotated[
        float | None, sampling_flag("Keep the likeliest that add up to this. Default: the model's, or 0.9.")
    ] = None,
    seed: Annotated[int | None, sampling_flag("Makes sampling repeatable.")] = None,
) -> None:
    """Chat with a running server."""
    sampling: dict[str, Any] = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "seed": seed,
    }
    with connected(url) as client:
        llm, adapter = chosen_llm(url, model, lora_name)
        sampling |= {"lora_name": adapter} if adapter else {}
        chat = Terminal(client, llm, uuid.uuid4().hex if session is None else session, system, sampling)
        chat.greet()
        for path in images or ():
            chat.attach(path)
        try:
            chat.run()
        finally:
            if session is None:
                with suppress(UpwellError):
                    client.delete_session(chat.session_id, **llm)


class Terminal:
    """With piped input there is no one to try again, so it shows only replies and ends at an error."""

    def __init__(
        self,
        client: Client,
        llm: dict[str, Any],
        session_id: str,
        system: str | None,
        sampling: dict[str, Any],
    ) -> None:
        self._client, self._llm, self.session_id = client, llm, session_id
        self._images: list[bytes] = []
        self._system, self._sampling = system, sampling
        self._interactive = sys.stdin.isatty()

    def greet(self) -> None:
        info = self._client.info(timeout=CONNECT_SECONDS, **self._llm)
        for name, value in FALLBACK_SAMPLING.items():
            if self._sampling[name] is None and name not in info.get("sampling_defaults", {}):
                self._sampling[name] = value
        earlier = self._client.read_session(self.session_id, **self._llm)
        if self._interactive:
            with suppress(ImportError):
                import readline  # noqa: F401  Importing it gives `input` line editing and history.
            name = self._sampling.get("lora_name", info["model"])
            self._note(f"Chatting with {name}. /help lists the commands, and Ctrl-D leaves.")
            _show_messages(earlier)

    def attach(self, path: str) -> None:
        # A file that is dragged into a terminal comes quoted, or with its spaces escaped.
        with suppress(ValueError):
            if not os.path.exists(os.path.expanduser(path)):
                (path,) = shlex.split(path)
        image = file_bytes("the image", path)
        # The server says at once, and with its reason, if it cannot read this.
        self._client.chat("?", images=image, tokenize_only=True, **self._llm)
        self._images.append(image)

    def run(self) -> None:
        while True:
            try:
                if not self._obey(self._read().strip()):
                    return
            except EOFError:
                return self._note("")
            except KeyboardInterrupt:
                if not self._interactive:
                    raise
                self._note("\nCtrl-D or /exit leaves.")
            except (UpwellError, UnicodeDecodeError) as error:
                if not self._interactive:
                    sys.exit(f"upwell: {error}")
                typer.secho(_printable(str(error)), fg="red", err=True)

    def _read(self) -> str:
        lines = [input("\n> " if self._interactive else "")]
        while lines[-1].endswith("\\"):
            lines[-1] = lines[-1][:-1]
            lines.append(input("  " if self._interactive else ""))
        return "\n".join(lines)

    def _obey(self, line: str) -> bool:
        """Whether to go on."""
        match found.groups() if (found := _COMMAND.fullmatch(line)) else None:
            case None:
                if line:
                    self._say(line)
            case ("/exit" | "/quit", None):
                return False
            case ("/history", None):
                _show_messages(self._client.read_session(self.session_id, **self._llm))
            case ("/reset", None):
                self._client.reset_session(self.session_id, **self._llm)
                self._images = []
                self._note("The conversation starts afresh.")
            case ("/system", str(text)):
                self._system = text
            case ("/image", str(path)):
                self.attach(path)
                self._note("The image goes with your next message.")
            case _:
                typer.echo(HELP, err=True)
        return True

    def _say(self, text: str) -> None:
        messages = [] if self._system is None else [{"role": "system", "content": self._system}]
        messages.append({"role": "user", "content": text})
        chunks, began = [], time.monotonic()
        # Even if the turn fails, or too many images would fail every later one.
        images, self._images = self._images, []
        stream = self._client.stream_chat(
            messages, session_id=self.session_id, images=images, **self._llm, **self._sampling
        )
        try:
            with closing(stream):
                for chunk in stream:
                    chunks.append(chunk)
                    print(_printable(chunk.text), end="", flush=True)
        except KeyboardInterrupt:
            if not self._interactive:
                raise
            return self._note("\nStopped. The model will not remember this turn.")
        except UpwellError:
            print(end="\n" if chunks else "")
            raise
        print(flush=True)
        self._note(_summary(Completion.join(chunks), time.monotonic() - began))

    def _note(self, text: str) -> None:
        if self._interactive:
            typer.secho(_printable(text), dim=True, err=True)


def _summary(reply: Completion, seconds: float) -> str:
    notes = [f"{reply.num_output_tokens} tokens in {seconds:.1f} s"]
    if reply.finish_reason in ENDINGS:
        notes.append(ENDINGS[reply.finish_reason])
    if reply.dropped_turns:
        notes.append(f"oldest turns dropped to make room: {reply.dropped_turns}")
    return f"({'; '.join(notes)})"


def _show_messages(messages: list[dict[str, Any]]) -> None:
    for message in messages:
        typer.echo(
            typer.style(_printable(f"{message['role']}: "), bold=True) + _printable(message["content"])
        )


def _printable(text: str) -> str:
    encoding = sys.stdout.encoding
    return _CONTROL_CHARACTERS.sub("", text).encode(encoding, "replace").decode(encoding)
