"""`upwell chat`, in a pseudo-terminal and in a pipe."""

import os
import pty
import select
import signal
import subprocess
import sys

from tests.support.serving import UPWELL, free_ports, wait_for
from upwell_client import Client


def run(*arguments, typed):
    command = [*UPWELL, "chat", *arguments]
    return subprocess.run(command, input=typed, capture_output=True, encoding="utf-8", timeout=120)


def test_ctrl_c_stops_the_reply_and_not_the_program(smollm_server):
    ours, theirs = pty.openpty()
    flags = ["--url", smollm_server.http_url, "--session", "terminal", "--temperature", "0"]
    # A new session with the terminal as its own, so that typing Ctrl-C sends the signal.
    process = subprocess.Popen(
        ["setsid", "--ctty", *UPWELL, "chat", *flags],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    screen = bytearray()

    def expect(text):
        def shown():
            while select.select([ours], [], [], 0)[0]:
                screen.extend(os.read(ours, 4096))
            return text in screen

        wait_for(shown)
        del screen[: screen.index(text) + len(text)]

    try:
        expect(b"> ")
        os.write(ours, b"Write a very long story about a dragon.\n")
        expect(b"dragon.")
        expect(b" the ")
        os.write(ours, b"\x03")
        expect(b"Stopped")
        expect(b"> ")
        os.write(ours, b"What is the capital\\\nof France?\n")
        expect(b"Paris")
        expect(b"> ")
        os.write(ours, b"\x04")
        assert process.wait(60) == 0
    finally:
        print(screen.decode(errors="replace"), file=sys.stderr)
        process.kill()
        os.close(ours)
        os.close(theirs)
    with Client(smollm_server.http_url) as client:
        question, _ = client.read_session("terminal")
    assert question["content"] == "What is the capital\nof France?"


def test_piped_input_gives_only_printable_replies(tiny_server):
    flags = ["--url", tiny_server.grpc_url, "--session", "piped", "--system", "S", "--max-tokens", "200"]
    done = run(*flags, "--seed", "1", typed="one\n/reset\n\n/etc/hosts is what?\n")
    with Client(tiny_server.http_url) as client:
        system, question, reply = (message["content"] for message in client.read_session("piped"))
    assert (done.returncode, done.stderr, system, question) == (0, "", "S", "/etc/hosts is what?")
    printable = "".join(c for c in reply if c in "\t\n" or not (c < " " or "\x7f" <= c <= "\x9f"))
    assert printable != reply and done.stdout.endswith(printable + "\n")


def test_no_server():
    done = run("--url", f"http://127.0.0.1:{free_ports(1)[0]}", typed="")
    assert done.returncode == 1 and "Is `upwell serve` running there?" in done.stderr
