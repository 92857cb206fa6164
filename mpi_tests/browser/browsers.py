"""Starts headless Chromium and Firefox without network access, and controls them over WebDriver BiDi."""

import json
import os
import re
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from http.client import HTTPConnection

import websocket

TIMEOUT_SECONDS = 120
CHROMIUM_FLAGS = [
    "headless",
    "disable-gpu",
    "disable-quic",
    "no-first-run",
    "disable-background-networking",
    "disable-component-update",
    "disable-sync",
    "no-proxy-server",
    "disable-extensions",
    "disable-features=BackForwardCache,RenderDocument,SpareRendererForSitePerProcess,InitialWebUI,"
    "WebUIReloadButton,WebUIOmniboxPopup,WebUIOmniboxAimPopup",
    "kiosk",
    "host-resolver-rules=MAP * ~NOTFOUND",
    *["no-sandbox"] * (os.geteuid() == 0),
]
FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    # Start fewer processes, and preload nothing.
    "fission.autostart": False,
    "dom.ipc.processPrelaunch.enabled": False,
    "browser.sessionhistory.max_total_viewers": 0,
    "ui.prefersReducedMotion": 1,
    "places.history.enabled": False,
    "browser.chrome.site_icons": False,
    "browser.sessionstore.interval": 3_600_000,
    "browser.newtab.preload": False,
    "accessibility.force_disabled": 1,
}


class Session:
    """A browser tab. `errors` collects its uncaught exceptions and policy violations."""

    def __init__(self, port, path):
        connection = socket.create_connection(("127.0.0.1", port), TIMEOUT_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = websocket.create_connection(
            f"ws://127.0.0.1:{port}{path}", socket=connection, suppress_origin=True, skip_utf8_validation=True
        )
        self.message_id, self.tab, self.errors = 0, None, []

    def send(self, method, **params):
        self.message_id += 1
        self.socket.send(json.dumps({"id": self.message_id, "method": method, "params": params}))
        while (message := json.loads(self.socket.recv())).get("id") != self.message_id:
            if message.get("method") == "log.entryAdded" and message["params"]["level"] == "error":
                self.errors.append(message["params"]["text"])
        assert message["type"] == "success", f"{method}: {message['message']}"
        return message["result"]

    def open_tab(self):
        # In Firefox's first tab, the address bar keeps the focus.
        self.tab = self.send("browsingContext.create", type="tab")["context"]
        self.send("session.subscribe", events=["log.entryAdded"])
        self.send(
            "script.addPreloadScript",
            functionDeclaration="""() => addEventListener(
            "securitypolicyviolation", (event) => console.error(`policy: ${event.effectiveDirective}`))""",
        )
        return self

    def send_to_tab(self, method, **params):
        return self.send(method, context=self.tab, **params)

    def run(self, function, *arguments):
        """Calls a JavaScript function in the page. The arguments and the result are passed as JSON."""
        call = f"(async () => JSON.stringify(await ({function})(...{json.dumps(arguments)}) ?? null))()"
        response = self.send("script.evaluate", expression=call, target={"context": self.tab}, awaitPromise=True)
        assert response["type"] == "success", response["exceptionDetails"]["text"]
        return json.loads(response["result"]["value"])


@contextmanager
def start_server(command, port_pattern, directory):
    """Runs `command` until the context exits, and yields the port that `port_pattern` finds in its output."""
    log = directory / "log"
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output, env={**os.environ, "HOME": str(directory)}) as process,
    ):
        try:
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while not (found := re.search(port_pattern, log.read_text())):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)
            yield int(found[1])
        finally:
            process.terminate()


@contextmanager
def start_chromium(directory):
    def send_request(method, path, body=None):
        connection = HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_SECONDS)
        connection.request(method, path, body and json.dumps(body))
        return json.load(connection.getresponse())["value"]

    with start_server(["chromedriver", "--port=0"], r"successfully on port (\d+)\.", directory) as port:
        options = {"binary": shutil.which("chromium"), "args": ["--" + flag for flag in CHROMIUM_FLAGS]}
        response = send_request(
            "POST", "/session", {"capabilities": {"alwaysMatch": {"webSocketUrl": True, "goog:chromeOptions": options}}}
        )
        assert "sessionId" in response, response
        path = "/session/" + response["sessionId"]
        try:
            yield Session(port, path).open_tab()
        finally:
            send_request("DELETE", path)


@contextmanager
def start_firefox(directory):
    """Debian has no geckodriver, and Firefox needs none for this protocol."""
    profile = directory / "profile"
    profile.mkdir()
    (profile / "user.js").write_text(
        "".join(f'user_pref("{name}", {json.dumps(value)});\n' for name, value in FIREFOX_PREFERENCES.items())
    )
    command = [
        "firefox-esr",
        "--headless",
        "--kiosk",
        "--no-remote",
        "--profile",
        profile,
        "--remote-debugging-port=0",
        "about:blank",
    ]
    with start_server(command, r"BiDi listening on ws://[^:]+:(\d+)\s", directory) as port:
        session = Session(port, "/session")
        session.send("session.new", capabilities={})
        yield session.open_tab()
