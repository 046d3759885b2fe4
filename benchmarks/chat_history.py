"""How much sooner the prefix cache brings the first token of a long conversation's next turn.

Needs a running `upwell serve` with a context above the history. Exits with 1 if the bar is missed.
"""

import argparse
import statistics
import sys
import time
import uuid

from upwell_client import Client, Completion, UpwellError
from upwell_client.protocol import DEFAULT_URL

BAR = 10
REPLY_TOKENS = 32
QUESTION = "Which of those harbours would you choose for a small sailing boat in winter, and why?"


def history(turns: int) -> list[dict[str, str]]:
    """Its first words are new to the server, so nothing after them is cached."""
    messages = [{"role": "system", "content": f"{uuid.uuid4().int % 10**12:012} You are a harbour pilot."}]
    for number in range(turns):
        answer = (
            f"Harbour {number} has {3 + number % 9} metres of water at low tide, a stone pier on its "
            "northern side, and good shelter from every wind but the south-westerly."
        )
        messages += [
            {"role": "user", "content": f"What should I know about harbour {number}?"},
            {"role": "assistant", "content": answer},
        ]
    return [*messages, {"role": "user", "content": "Thank you. Please sum that up."}]


def turns_for(client: Client, tokens: int) -> int:
    """The fewest that reach `tokens`, going by two short samples."""
    short, longer = (client.chat(history(turns), max_tokens=1).num_input_tokens for turns in (1, 2))
    return 1 + -(-(tokens - short) // (longer - short))


def timed_turn(client: Client, session_id: str, messages: str | list[dict[str, str]]) -> tuple[float, int]:
    """The seconds to the first token, and the prompt's length."""
    sent = time.perf_counter()
    stream = client.stream_chat(messages, session_id=session_id, max_tokens=REPLY_TOKENS, temperature=0)
    first = next(stream)
    seconds = time.perf_counter() - sent
    if Completion.join([first, *stream]).dropped_turns:
        sys.exit("the history does not fit the server's window; lower --tokens")
    return seconds, first.num_input_tokens


def measure(client: Client, tokens: int, repeats: int) -> float:
    turns, ratios = turns_for(client, tokens), []
    for _ in range(repeats):
        session_id = uuid.uuid4().hex
        cold, cold_tokens = timed_turn(client, session_id, history(turns))
        warm, warm_tokens = timed_turn(client, session_id, QUESTION)
        client.delete_session(session_id)
        ratios.append(cold / warm)
        print(
            f"cold: {cold * 1000:.0f} ms for {cold_tokens} tokens; "
            f"next turn: {warm * 1000:.0f} ms for {warm_tokens} tokens; {ratios[-1]:.1f}x",
            flush=True,
        )
    return statistics.median(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default=DEFAULT_URL)
    parser.add_argument("--tokens", type=int, default=3000, help="the length of the history")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    try:
        with Client(arguments.url) as client:
            model = client.info()["model"]
            ratio = measure(client, arguments.tokens, arguments.repeats)
    except UpwellError as error:
        sys.exit(str(error))
    print(f"{model}: the next turn's first token comes {ratio:.1f}x sooner (median; the bar is {BAR}x)")
    sys.exit(ratio < BAR)


if __name__ == "__main__":
    main()
