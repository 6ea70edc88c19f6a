"""The client's methods as plain functions, each with a blocking twin."""

import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, TypeVar

from fetchd.api.client import Client
from fetchd.api.keywords import Location, PullKeywords
from fetchd.api.watching import BlockingWatcher, Session, Watcher
from fetchd.runtime.threads import blocking

P = ParamSpec("P")
T = TypeVar("T")


def _on_its_own_client(
    method: Callable[Concatenate[Client, P], Coroutine[Any, Any, T]],
) -> Callable[P, Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def call(*args: P.args, **keywords: P.kwargs) -> T:
        async with Client() as client:
            return await method(client, *args, **keywords)

    signature = inspect.signature(method)
    without_self = signature.replace(parameters=list(signature.parameters.values())[1:])
    call.__dict__["__signature__"] = without_self
    call.__qualname__, call.__module__ = method.__name__, "fetchd"
    return call


def watch(url: Location, *, interval: float = 5, into: Any = None, **keywords: Any) -> Watcher:
    @contextlib.asynccontextmanager
    async def lend(given: PullKeywords) -> AsyncIterator[Session]:
        """A client lasts for one version, so a loop that is left has nothing to close."""
        async with Client() as client:
            yield client._lend(url, given)

    return Watcher(lend, interval, into, keywords)


def watch_sync(
    url: Location, *, interval: float = 5, into: Any = None, **keywords: Any
) -> BlockingWatcher:
    """`watch`, for a plain `for`."""
    return BlockingWatcher(watch(url, interval=interval, into=into, **keywords))


watch.__doc__ = Client.watch.__doc__

pull = _on_its_own_client(Client.pull)
get = _on_its_own_client(Client.get)
describe = _on_its_own_client(Client.describe)
diff = _on_its_own_client(Client.diff)
export = _on_its_own_client(Client.export)
publish = _on_its_own_client(Client.publish)
push = _on_its_own_client(Client.push)
load_checkpoint = _on_its_own_client(Client.load_checkpoint)
load_into = _on_its_own_client(Client.load_into)
load_pretrained = _on_its_own_client(Client.load_pretrained)
load_dataset = _on_its_own_client(Client.load_dataset)
save_checkpoint = _on_its_own_client(Client.save_checkpoint)

pull_sync = blocking(pull)
get_sync = blocking(get)
describe_sync = blocking(describe)
diff_sync = blocking(diff)
export_sync = blocking(export)
publish_sync = blocking(publish)
push_sync = blocking(push)
load_checkpoint_sync = blocking(load_checkpoint)
load_into_sync = blocking(load_into)
load_pretrained_sync = blocking(load_pretrained)
load_dataset_sync = blocking(load_dataset)
save_checkpoint_sync = blocking(save_checkpoint)
