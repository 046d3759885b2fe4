import socket

from upwell_engine.request import Request, SamplingParams
from upwell_server.engine_process import protocol
from upwell_server.engine_process.channel import LENGTH, Channel


def test_posting_never_waits_for_the_reader_and_keeps_order():
    params = SamplingParams(seed=2**64 - 1, logit_bias={5: 1.0})
    writer, reader = (Channel(end, protocol.ToEngine) for end in socket.socketpair())
    sent = [
        protocol.Submit(str(n), protocol.pack(Request(str(n), "猫" * 10_000, params))) for n in range(200)
    ]
    for number, message in enumerate(sent):
        writer.post(message, urgent=number % 7 == 0)
    writer.post(None)
    received = reader.receive(1)
    assert len(received) == 1
    while messages := reader.receive():
        received += messages
    assert received == sent
    writer.close()
    reader.close()


def test_large_requests_that_queue_up_each_get_a_frame():
    writer, reader = (Channel(end, protocol.ToEngine) for end in socket.socketpair())
    sent = [protocol.Submit(str(n), bytes(size)) for n, size in enumerate([2**26, *[2**21] * 4])]
    for message in [*sent, None]:
        writer.post(message)
    assert list(iter(reader.receive, [])) == [[each] for each in sent]
    writer.close()
    reader.close()


def test_a_peer_that_dies_in_mid_frame_reads_as_gone():
    dying, end = socket.socketpair()
    with dying:
        dying.sendall(LENGTH.pack(100) + b"half")
    reader = Channel(end, protocol.ToEngine)
    assert reader.receive() == []
    reader.post(protocol.Cancel("nobody hears this"))
    reader.close()
