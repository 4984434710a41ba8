"""chdb, ClickHouse's embedded build, behind as much of its HTTP interface as clickhouse-connect uses.

Usage: python -m tests.clickhouse FOLDER PORT
"""

import http.server
import queue
import re
import sys
import tempfile
import urllib.parse

import chdb

IDLE = queue.SimpleQueue()
NOT_SETTINGS = re.compile(r"query|query_id|database|session_.*|wait_end_of_query|.*http.*|client_protocol_version")


def run(text, body, settings):
    try:
        connection = IDLE.get_nowait()
    except queue.Empty:
        connection = chdb.connect(sys.argv[1])
    try:
        for key, value in settings.items():
            connection.query(f"set {key} = '{value}'")
        if inserted := re.match(rb"(?is)(insert into .*?) format (\w+)\n?", whole := text + body):
            with tempfile.NamedTemporaryFile() as file:
                file.write(whole[inserted.end() :])
                file.flush()
                return connection.query(
                    f"{inserted[1].decode()} from infile '{file.name}' format {inserted[2].decode()}"
                ).bytes()
        kind = re.search(rb"(?i)\bformat (\w+)\s*$", whole)
        return connection.query(whole.decode(), kind[1].decode() if kind else "TabSeparated").bytes()
    finally:
        for key in settings:
            connection.query(f"set {key} = default")
        IDLE.put(connection)


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        query, parts = dict(urllib.parse.parse_qsl(self.path.partition("?")[2])), []
        while "Transfer-Encoding" in self.headers and (not parts or parts[-1]):
            parts.append(self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2])
        body = b"".join(parts) or self.rfile.read(int(self.headers.get("Content-Length", 0)))
        settings = {key: value for key, value in query.items() if not NOT_SETTINGS.fullmatch(key)}
        try:
            status, reply = 200, run(f"{query['query']}\n".encode() if "query" in query else b"", body, settings)
        except RuntimeError as error:
            status, reply = 500, str(error).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Handler).serve_forever()
