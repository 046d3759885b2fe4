import pytest

from upwell_engine.errors import InvalidArgument
from upwell_server.chat.window import WindowManager, extended

SYSTEM = {"role": "system", "content": "s" * 10}


def encode(messages):
    return [ord(character) for message in messages for character in message["content"]]


def said(role, content):
    return {"role": role, "content": content}


def turns(count):
    """Ten tokens each."""
    return [said(role, f"{number:05}") for number in range(count) for role in ("user", "assistant")]


def converse(manager, count, reply_tokens):
    history, windows = [SYSTEM], []
    for number in range(count):
        windows.append(manager.fit([*history, said("user", f"{number:05}")], encode, reply_tokens))
        history = [*windows[-1].messages, said("assistant", "reply")]
    return windows


def test_a_conversation_that_just_fits_loses_nothing():
    messages = [SYSTEM, *turns(7), said("user", "12345")]
    assert WindowManager(100).fit(messages, encode, 15).messages == messages
    assert WindowManager(100).fit(messages, encode, 16).dropped_turns == 3


def test_a_long_conversation_keeps_the_system_message_the_newest_turns_and_room_to_reply():
    dropped = 0
    for number, window in enumerate(converse(WindowManager(400), 200, 50)):
        dropped += window.dropped_turns
        assert window.prompt == encode(window.messages) and len(window.prompt) + 50 <= 400
        assert window.messages[0] == SYSTEM
        assert [int(message["content"]) for message in window.messages[1::2]] == list(
            range(dropped, number + 1)
        )
    assert dropped > 150


@pytest.mark.parametrize("manager", [WindowManager(400), WindowManager(10_000, max_turns=33)])
def test_strides_keep_the_prompt_a_continuation_of_the_one_before(manager):
    prompts = [window.prompt for window in converse(manager, 200, 50)]
    misses = sum(prompts[i + 1][: len(prompts[i])] != prompts[i] for i in range(199))
    assert 10 < misses < 20


@pytest.mark.parametrize("limit", [1, 2, 3, 10])
def test_the_turn_limit_counts_the_new_turn(limit):
    counts = [len(window.messages) // 2 for window in converse(WindowManager(10_000, limit), 30, 5)]
    assert max(counts) == limit and min(counts[1:]) >= min(2, limit)


@pytest.mark.parametrize("reply_tokens", [None, 10**6])
def test_a_reply_without_a_usable_limit_gets_a_quarter(reply_tokens):
    assert max(len(window.prompt) for window in converse(WindowManager(400), 50, reply_tokens)) == 295


def test_a_stride_spares_the_previous_turn():
    messages = [*turns(2), said("user", "x" * 40), said("assistant", "y" * 40), said("user", "z")]
    assert WindowManager(100).fit(messages, encode, 10).messages == messages[4:]


def test_a_tool_result_stays_with_its_question():
    current = [said("user", "q" * 40), said("assistant", "call"), said("tool", "r" * 40)]
    assert WindowManager(100).fit([*turns(3), *current], encode, 10).messages == current
    assert WindowManager(100).fit([*current, *turns(1), said("user", "a")], encode, 10).dropped_turns == 1


def test_only_a_turn_that_leaves_no_token_for_a_reply_is_refused():
    assert len(WindowManager(100).fit([SYSTEM, *turns(2), said("user", "x" * 89)], encode, 50).prompt) == 99
    with pytest.raises(InvalidArgument, match=r"holds 100 tokens.* takes 100"):
        WindowManager(100).fit([SYSTEM, said("user", "x" * 90)], encode, 50)


def test_a_new_system_message_replaces_the_old():
    new = [said("system", "new"), said("user", "a")]
    assert extended([SYSTEM, *turns(1)], new) == [new[0], *turns(1), new[1]]
    assert extended([SYSTEM, *turns(1)], new[1:]) == [SYSTEM, *turns(1), new[1]]
