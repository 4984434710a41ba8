import itertools

from hypothesis import given
from hypothesis import strategies as st

from feeds.scanner import SLICE_MESSAGES, Scanner

words = st.binary(min_size=1, max_size=12).filter(lambda word: not set(word) & set(b" \t\r\n"))
bodies = st.one_of(st.binary(max_size=40), st.sampled_from([b"MSG a 1 2\r\nhi\r\n", b"PING\r\n", b"\r\n"]))
messages = st.tuples(words, st.sampled_from([1, 1, 2, 11]), st.just(b"") | words, st.just(b"") | bodies, bodies)
controls = st.sampled_from([b"PING\r\n", b"PONG\r\n", b"+OK\r\n", b"-ERR 'MSG 1'\r\n", b'INFO {"a":"MSG b 1 2"}\r\n'])


def spell(item):
    if isinstance(item, bytes):
        return item
    subject, sid, reply, headers, payload = item
    sizes = [len(headers), len(headers + payload)] if headers else [len(payload)]
    line = [b"HMSG" if headers else b"MSG", subject, b"%d" % sid, *filter(None, [reply]), *(b"%d" % n for n in sizes)]
    return b" ".join(line) + b"\r\n" + headers + payload + b"\r\n"


def scan(chunks):
    scanner, found = Scanner(1), []
    for chunk in chunks:
        scanner.feed(chunk)
        while scanned := scanner.next():
            data = scanned.data.tobytes()
            for subject, subject_end, reply, reply_end, headers, start, end in scanned.messages.tolist():
                found.append(
                    (data[subject:subject_end], 1, data[reply:reply_end], data[headers:start], data[start:end])
                )
            found += filter(None, [scanned.others])
    return found


@given(st.lists(messages | controls, max_size=12), st.lists(st.integers(0, 600), max_size=30))
def test_any_split_of_the_stream_gives_the_same_messages_and_hands_back_the_rest(items, cuts):
    stream = b"".join(map(spell, items))
    chunks = [stream[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), len(stream) + 600])]
    assert scan(chunks) == [item if isinstance(item, tuple) and item[1] == 1 else spell(item) for item in items]


def test_a_message_larger_than_the_buffer_and_more_messages_than_a_slice_come_whole():
    items = [(b"a", 1, b"", b"", b"%d" % i) for i in range(SLICE_MESSAGES + 5)] + [
        (b"b", 1, b"", b"", b"x" * 5_000_000)
    ]
    stream = b"".join(map(spell, items))
    assert scan(stream[at : at + 900_000] for at in range(0, len(stream), 900_000)) == items
