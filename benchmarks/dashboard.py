"""How fast the pages come, and what viewers cost the worker.

    python benchmarks/dashboard.py pages HOME     # in Chromium; benchmarks/archive.py makes a large home
    python benchmarks/dashboard.py viewers        # a cell's latency, with and without five on the live page

A viewer speaks Streamlit's protocol and draws nothing, as if its browser were on another machine.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from cells import measure
from playwright.sync_api import sync_playwright
from streamlit.proto.BackMsg_pb2 import BackMsg
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg
from websockets.sync.client import connect

from cobotstream.storage.home import Home
from cobotstream.workflows.launcher import dashboard
from cobotstream.workflows.starters import ensure_starters

LAST_WORDS = {
    "Floor": "The last quarter of an hour",
    "Live cell": "Table tilt",
    "Shift": "Download the incidents",
    "Incidents": "What has been done",
    "Accuracy": "Each version that served",
    "Convergence": "Promotions and rollbacks",
}
IS_DRAWN = """words => document.body.innerText.includes(words)
    && document.querySelector('[data-testid="stApp"]').dataset.testScriptState == "notRunning"
    && [...document.querySelectorAll('[data-testid="stVegaLiteChart"]')].every(it => it.querySelector("svg"))"""


def pages(home: Home, rounds: int = 5) -> None:
    """From the click until every chart is drawn. Each round waits until the server's caches have run out."""
    took_ms: dict[str, list[int]] = {}
    with dashboard(home) as url, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.goto(f"{url}/convergence")
        page.wait_for_function(IS_DRAWN, arg=LAST_WORDS["Convergence"])
        for _ in range(rounds):
            time.sleep(11)
            for name, words in LAST_WORDS.items():
                link, started = page.get_by_role("link", name=name).element_handle(), time.perf_counter()
                link.evaluate("link => link.click()")
                page.wait_for_function(IS_DRAWN, arg=words, polling=20)
                took_ms.setdefault(name, []).append(round(1000 * (time.perf_counter() - started)))
                time.sleep(1)
                if name == "Accuracy" and len(took_ms[name]) == 1:  # the choice lasts, for the other rounds
                    page.get_by_label("Over the last").first.click()
                    page.get_by_role("option", name="Week").click()
                    time.sleep(3)
    for name, each in took_ms.items():
        print(json.dumps({"page": name, "median_ms": statistics.median(each), "ms": each}))


def view(url: str, refreshes: Any) -> None:
    os.nice(19)
    with connect(
        f"{url.replace('http', 'ws')}/_stcore/stream", subprotocols=["streamlit"], max_size=None
    ) as socket:
        request, due, every_s = BackMsg(), 0.0, 2.0
        request.rerun_script.page_name = "live"
        while True:
            if time.monotonic() >= due:
                due = time.monotonic() + every_s
                socket.send(request.SerializeToString())
            with suppress(TimeoutError):
                message = ForwardMsg.FromString(socket.recv(max(due - time.monotonic(), 0)))
                if message.HasField("auto_rerun") and message.auto_rerun.interval < 1:
                    request.rerun_script.fragment_id = message.auto_rerun.fragment_id
                    every_s = message.auto_rerun.interval
                if message.script_finished == ForwardMsg.FINISHED_FRAGMENT_RUN_SUCCESSFULLY:
                    refreshes.append(time.monotonic())


def viewers(count: int, seconds: float) -> None:
    with tempfile.TemporaryDirectory() as folder, multiprocessing.Manager() as manager:
        home, refreshes = Home(Path(folder)), manager.list()
        shutil.copytree(Home.at().models, home.models)
        with dashboard(home) as url:
            (server,) = [child for child in psutil.Process().children() if "streamlit" in child.cmdline()]
            each = [multiprocessing.Process(target=view, args=(url, refreshes)) for _ in range(count)]
            for viewer in each:
                viewer.start()
            figures = measure(home, "closed-loop", 1, seconds, dashboard=server)
            for viewer in each:
                viewer.kill()
        rate = len(refreshes) / count / (refreshes[-1] - refreshes[0]) if count else None
    print(
        json.dumps({"viewers": count, "refreshes_a_second": rate and round(rate, 2), **figures}), flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["pages", "viewers"])
    parser.add_argument("home", type=Path, nargs="?")
    parser.add_argument("--viewers", type=int, nargs="+", default=[0, 5, 0, 5])
    parser.add_argument("--seconds", type=float, default=60)
    options = parser.parse_args()
    if options.what == "pages":
        return pages(Home.at(options.home))
    ensure_starters(Home.at())
    for count in options.viewers:
        viewers(count, options.seconds)


if __name__ == "__main__":
    main()
