"""The dashboard as a process, and plain HTTP to it."""

import contextlib
import http.client
import json
import subprocess
from urllib.parse import urlencode, urlsplit

from tests.support.cluster import BENCHFLEET
from tests.support.waiting import DEADLINE_SECONDS, until


def fetch(port, path, method="GET", **headers):
    """The status, the headers and the text."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=DEADLINE_SECONDS)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.headers, response.read().decode()


class Dashboard:
    def __init__(self, server=None, *flags):
        command = [*BENCHFLEET, "dashboard", *([f"--server={server}"] if server else []), "--port=0", *flags]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.link = self.process.stdout.readline().strip()
        assert self.link, "the dashboard did not start"
        self.port, self.token = urlsplit(self.link).port, urlsplit(self.link).query.removeprefix("token=")

    def ask(self, source, **query):
        status, _, text = fetch(self.port, f"/data/{source}?{urlencode(query | {'token': self.token})}")
        assert status == 200, text
        return json.loads(text)

    def value(self, source, **query):
        return until(lambda: self.ask(source, **query)["value"])

    def close(self):
        self.process.terminate()
        self.process.communicate(timeout=DEADLINE_SECONDS)
        assert self.process.returncode == 0
