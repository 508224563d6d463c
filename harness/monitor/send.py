"""Send one message through Apprise. The agent starts this, because the library would double its memory.

Standard input: `{urls: {name: url}, title, body}`. Without a body the URLs are only checked.
Standard output: the names of those that failed.
"""

import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import apprise

_LIFETIME_S = 60


def main() -> None:
    signal.alarm(_LIFETIME_S)  # in case the agent is killed meanwhile
    request = json.load(sys.stdin)
    services = {name: apprise.Apprise() for name in request["urls"]}
    understood = {name: services[name].add(url) for name, url in request["urls"].items()}

    def works(name: str) -> bool:
        if not understood[name] or "body" not in request:
            return understood[name]
        return bool(services[name].notify(request["body"], request["title"], body_format=apprise.NotifyFormat.TEXT))

    with ThreadPoolExecutor(len(services)) as pool:
        print(json.dumps([name for name, ok in zip(services, pool.map(works, services), strict=True) if not ok]))


if __name__ == "__main__":
    main()
