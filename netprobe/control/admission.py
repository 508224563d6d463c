"""Decide whether a caller that knows the job's id and token may have a seat, and whether it may stop the job's start.

A name is easy to guess, and two jobs may have the same one. So a caller also needs the job's content, and the folder's
key if that is required.
"""

from netprobe.control import session_errors
from netprobe.control.greeting import Caller, Credentials, Ending
from netprobe.control.place import Place
from netprobe.support.host_name import host_name


def refusal(place: Place, own: Credentials, caller: Caller) -> Ending | None:
    """Return why the caller gets no seat, or None. It tells the caller none of node 0's values."""
    hello, content = caller.hello, caller.shown.content
    if content != own.content:
        keys = [key for key in own.content | content if own.content.get(key) != content.get(key)]
        return session_errors.disagreement(place, hello) or session_errors.other_content(hello, keys)
    if own.key_is_required and not caller.has_key:
        return session_errors.no_folder_key(hello.rank, hello.hostname)
    if caller.shown.requires_key and not caller.has_key:
        return session_errors.no_folder_key(0, host_name())
    return None


def is_related(own: Credentials, caller: Caller) -> bool:
    """Return whether a refused caller was started for this job, and is a node with a mistake rather than a stranger."""
    if own.token or caller.has_key:
        return True
    return bool(own.origin) and own.origin == caller.shown.origin and not own.key_is_required
