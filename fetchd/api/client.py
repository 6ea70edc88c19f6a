"""The client: every public call, over one cache and connections that are kept between calls."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, cast

from msgspec.structs import replace
from propcache.api import cached_property

from fetchd.api.dispatch import Call, Dispatcher
from fetchd.api.keywords import Location, PullKeywords, SourceKeywords, many, request_for
from fetchd.api.loads import Loads, Prepared, checkpoint_loader, with_callers_gpu
from fetchd.api.mnist import pull_split
from fetchd.api.progress import Onlooker, log_notices, shown
from fetchd.api.watching import Session, Watcher
from fetchd.cache.store import Cache
from fetchd.config import Settings, load_settings
from fetchd.errors import IntegrityError, NotCachedError
from fetchd.events import OnEvent, Reporter
from fetchd.model.description import Description, Preview
from fetchd.model.entry import Entry
from fetchd.model.request import Request, only_globs, without_globs
from fetchd.origins.hub.rivals import refuse_rivals
from fetchd.runtime.disk import local_path
from fetchd.runtime.threads import off_loop

if TYPE_CHECKING:
    from fetchd.api.publishing import Publisher
    from fetchd.loader.checkpoint import Checkpoint
    from fetchd.loader.dataset import Dataset
    from fetchd.loader.into import LoadReport, Rename
    from fetchd.loader.options import Slices
    from fetchd.loader.torch.ranks import Ranks
    from fetchd.model.difference import Difference
    from fetchd.model.plan import Plan
    from fetchd.net.connections import Guard
    from fetchd.publishing.push import Published


T = TypeVar("T")


class Client:
    """Use it as `async with fetchd.Client() as client:`. It belongs to one event loop.

    Args:
        cache_dir: In place of the one in the settings.
        settings: In place of those from the environment and the settings files.
        guard: Restricts where the client may connect. The daemon gives one.
    """

    def __init__(
        self,
        cache_dir: Location | None = None,
        *,
        settings: Settings | None = None,
        guard: Guard | None = None,
    ) -> None:
        self._cache_dir = cache_dir and os.path.abspath(local_path(cache_dir, "cache_dir"))
        self._settings, self._guard = settings, guard

    @property
    def settings(self) -> Settings:
        """`async with` reads them on a thread. Without it, the first use does."""
        self._settings = self._settings or load_settings()
        return self._settings

    @cached_property
    def cache(self) -> Cache:
        return self._cache_at(self._cache_dir or self.settings.cache_dir)

    @cached_property
    def _dispatcher(self) -> Dispatcher:
        return Dispatcher(self.settings, self._guard)

    @cached_property
    def _loads(self) -> Loads:
        return Loads(self.settings, self._dispatcher)

    async def __aenter__(self) -> Self:
        self._settings = self._settings or await off_loop(load_settings)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._dispatcher.close()

    async def pull(self, url: Location, **keywords: Unpack[PullKeywords]) -> Entry:
        """Bring a checkpoint into the cache, or confirm that the cached copy is fresh.

        Args:
            url: A URL, `hf://org/name`, a path, or an id that `fetchd ls` printed.
            format: How it is stored: "npz" (the default) or "ann1".
            include: Globs of the tensors to take. Each must match some name.
            exclude: Globs of the tensors to leave out.
            files: Side files to cache too, relative to the source's folder.
            sha256: The digest that the main file must have.
            headers: Sent to the source's own scheme, host and port, and to no other.
            offline: Use the cache alone.
            refresh: Ask the origin whatever its max-age said, and fail if it gives no answer.
            pin: Keep it from eviction: of a source each new version in turn, of an id that one.
            cache_dir: In place of the client's.
            on_event: Called with each of `fetchd.events`, on the event loop.
            progress: With False, a long call shows no bar on a terminal or in a notebook. Nor does
                one with `on_event`.
        """
        return await self._dispatcher.fetch(self._call(url, keywords))

    async def get(
        self,
        url: Location,
        *,
        only: str | Iterable[str] | None = None,
        without: str | Iterable[str] | None = None,
        **keywords: Unpack[SourceKeywords],
    ) -> Path:
        """Bring a file, folder or repository into the cache as it was published, and give its path.

        A file has the shards that it names beside it. A folder has one set of weights, with its
        config and tokenizer. The files are read-only. `pull`'s keywords work here.

        The result may be evicted an hour after its last use, unless it is pinned. An edited file is
        restored. A file of yours in the folder that a loader would prefer, such as
        adapter_config.json, raises IntegrityError.

        Args:
            files: Globs of more files to take. "*" takes everything.
            only: Globs of files to take in place of the usual ones.
            without: Globs of files to leave out.
        """
        call = self._call(url, cast(PullKeywords, keywords))
        left_out = without_globs(many(without))
        files, others = only_globs(many(only), call.request.files)
        call = call.asking(format="original", files=files, without=left_out + others)
        entry = await self._dispatcher.fetch(call)
        await off_loop(refuse_rivals, entry)
        return entry.path

    async def fetch(self, request: Request, on_event: OnEvent | None = None) -> Entry:
        """`pull`, with its keywords as one value."""
        return await self._dispatcher.fetch(Call(request, self.cache, on_event or log_notices))

    async def describe(
        self, url: Location, *, stats: bool = False, bins: int = 0, **keywords: Unpack[PullKeywords]
    ) -> Description:
        """Tell a checkpoint's tensors, parameter count, files, metadata and graph, from its headers
        where possible.

        Args:
            stats: Pull it and read every value, to give each tensor's NaN and inf counts, range,
                mean and deviation as `.stats`.
            bins: Add a histogram of so many bins to those.
        """
        if not (stats or bins):
            return await self._dispatcher.describe(self._call(url, keywords))
        from fetchd.api.inspection import describe_with_stats

        call = self._call(url, keywords)
        async with shown(call.emit, "measuring"):
            return await describe_with_stats(self._loads, call, bins)

    async def diff(
        self, a: Location, b: Location, **keywords: Unpack[SourceKeywords]
    ) -> Difference:
        """Tell which tensors were added, removed and changed from `a` to `b`, in any two formats.

        Files with the same SHA-256 are neither downloaded nor read. `pull`'s keywords apply to
        both sources, though a lock file that names one need not name a local other.
        """
        from fetchd.api.inspection import diff

        first, second = (self._call(url, cast(PullKeywords, keywords)) for url in (a, b))
        async with shown(first.emit, "comparing"):
            return await diff(self._loads, first, second)

    async def describe_request(self, request: Request, *, for_digests: bool = False) -> Description:
        """`describe`, with its keywords as one value."""
        call = Call(request, self.cache, log_notices)
        return await self._dispatcher.describe(call, for_digests=for_digests)

    async def export(
        self,
        url: Location,
        out: Location,
        *,
        format: str | None = None,  # noqa: A002
        dtype: Any = None,
        overflow: str | None = None,
        **keywords: Unpack[SourceKeywords],
    ) -> Path:
        """Pull a checkpoint, write it to a file or a folder of your own, and return that path.

        Args:
            out: Its suffix picks the format. A name without one is a folder for
                `from_pretrained`, with model.safetensors, the config and the tokenizer. With a
                last slash it is that folder too, and the path of the weights in it is returned.
            format: "npz", "ann1" or "safetensors", where `out` does not say.
            dtype: Cast the floats to this, such as "bfloat16".
            overflow: "inf" or "saturate", for values that are too large for `dtype`. Without it,
                they are refused.
        """
        from fetchd.write.export import Destination, export_entry

        destination = await off_loop(Destination, os.fspath(out), format, dtype, overflow)
        call = self._call(url, cast(PullKeywords, keywords))
        call = call.asking(format="any", companions=destination.is_folder)
        async with shown(call.emit, "exporting"):
            entry = await self._fetch_to_export(call)
            warn = Reporter(entry.source, call.emit).notice
            return await export_entry(entry, call.request.selection, destination, warn)

    async def _fetch_to_export(self, call: Call) -> Entry:
        """A copy that was pulled without its config does, if the origin cannot be asked for it."""
        from fetchd.net.retry import UnreachableError

        try:
            entry = await self._dispatcher.fetch(call)
        except (NotCachedError, UnreachableError) as error:
            if call.request.refresh or not call.request.companions:
                raise
            request = replace(call.request, companions=False, offline=True)
            try:
                entry = await self._dispatcher.fetch(Call(request, call.cache, call.emit))
            except NotCachedError:
                raise error from None
            why = "its origin cannot be asked now"
        else:
            has_all = entry.record.has_companions or entry.files or not call.request.companions
            if has_all or not entry.id.startswith(call.request.url.strip().lower()):
                return entry
            why = "an id fetches nothing. Name the source to get them"
        Reporter(entry.source, call.emit).notice(
            f"Exporting the cached copy of {entry.source}, which may be stale. Its config and "
            f"tokenizer, if it has any, were never fetched, and {why}."
        )
        return entry

    async def save_checkpoint(
        self,
        tensors: Mapping[str, Any],
        out: Location,
        *,
        format: str | None = None,  # noqa: A002
        dtype: Any = None,
        overflow: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        progress: bool | None = None,
    ) -> Path:
        """Write numpy, torch or jax tensors to a file. The other arguments are as in `export`.

        Of nested state, containers, numbers, text and bytes come back as they were. Whatever has a
        `state_dict()` comes back as that dict, a plain object as its attributes, and a path, dtype
        or device as text. Anything else raises FormatError, as does nesting over 50 deep.

        Args:
            tensors: By name, or nested, as an optimizer's state is. `Checkpoint.nested` gives
                that back.
            metadata: npz holds whatever JSON can, safetensors only strings, and ANN1 none.
        """
        from fetchd.formats.memory import plan_from_tensors
        from fetchd.write.export import Destination, save_plan

        destination = await off_loop(Destination, os.fspath(out), format, dtype, overflow)
        as_text = destination.format == "safetensors"
        plan = await off_loop(plan_from_tensors, tensors, metadata, as_text=as_text)
        async with shown(self._listener(out, {"progress": progress}), "saving"):
            return await save_plan(plan, destination)

    async def push(
        self,
        url: Location,
        destination: Location,
        *,
        tag: str | None = None,
        keep: int | None = None,
        full_every: int = 1,
        without: str | Iterable[str] | None = None,
        **keywords: Unpack[SourceKeywords],
    ) -> Published:
        """Publish the files that `get` would give as the next version at a destination.

        Args:
            destination: A folder, `s3://`, `gs://` or `oci://`.
            tag: A lasting name for this version.
            keep: Remove all but this many of the last versions, and the tagged ones.
            full_every: Send full weights only once in so many versions, and patches between.
        """
        call = self._call(url, cast(PullKeywords, keywords))
        call = call.asking(format="original", without=without_globs(many(without)))
        async with self._publisher(call, destination, tag, keep, full_every) as publisher:
            return await publisher.push(self._dispatcher)

    async def publish(
        self,
        tensors: Mapping[str, Any],
        destination: Location,
        *,
        tag: str | None = None,
        keep: int | None = None,
        full_every: int = 1,
        metadata: Mapping[str, str] | None = None,
        cache_dir: Location | None = None,
        on_event: OnEvent | None = None,
        progress: bool | None = None,
    ) -> Published:
        """Publish numpy, torch or jax tensors, on any device, as safetensors.

        Leave them unchanged until it returns. The arguments are as in `push` and `save_checkpoint`.

        The shards need room in the cache's folder, which also keeps the latest version as the base
        of the next patch.
        """

        def prepare() -> Plan:
            from fetchd.formats.memory import plan_from_tensors
            from fetchd.write.export import require_fitting_metadata

            plan = plan_from_tensors(tensors, metadata, as_text=True)
            require_fitting_metadata(plan, "safetensors")
            cuda: Any = getattr(sys.modules.get("torch"), "cuda", None)
            if cuda and cuda.is_initialized():  # The copies run on other threads' streams.
                cuda.current_stream().synchronize()
            return plan

        keywords: PullKeywords = {
            "cache_dir": cache_dir,
            "on_event": on_event,
            "progress": progress,
        }
        call = self._call(destination, keywords)
        plan = await off_loop(with_callers_gpu(), prepare)
        async with self._publisher(call, destination, tag, keep, full_every) as publisher:
            return await publisher.publish(plan)

    @contextlib.asynccontextmanager
    async def _publisher(
        self, call: Call, destination: Location, tag: str | None, keep: int | None, full_every: int
    ) -> AsyncIterator[Publisher]:
        from fetchd.api.publishing import open_publisher
        from fetchd.publishing.push import PushOptions

        options = PushOptions(tag, keep, full_every)
        opening = open_publisher(self.settings, call, os.fspath(destination), options)
        async with shown(call.emit, "publishing"), opening as publisher:
            yield publisher

    async def preview(self, request: Request) -> Preview:
        """What `fetch` would download."""
        return await self._dispatcher.preview(Call(request, self.cache, log_notices))

    async def repair(
        self,
        entry: Entry,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        on_event: OnEvent | None = None,
    ) -> Entry:
        """Restore an entry's bytes, or fail and change nothing. `url` is its source, with any
        secrets. To name the source is to ask for what it has now, so if that is a new version, it
        takes the place of a current entry whose id is not pinned."""
        emit = on_event or log_notices
        return await self._dispatcher.repair(self.cache, entry, url, headers or {}, emit)

    async def load_checkpoint(
        self,
        url: Location,
        *,
        framework: str = "numpy",
        device: Any = "auto",
        dtype: Any = None,
        overflow: str | None = None,
        slices: Slices | None = None,
        mmap: bool = True,
        group: Any = None,
        **keywords: Unpack[PullKeywords],
    ) -> Checkpoint:
        """Pull a checkpoint, and return its tensors as a dict.

        Editing a tensor changes neither the cache nor another load. `pull`'s keywords work here.

        Args:
            framework: "numpy", "torch" or "jax".
            device: "auto" takes CUDA, then MPS, then the CPU. A named device that is absent
                raises DeviceError before anything is downloaded.
            dtype: Cast the floats to this, such as "bfloat16". Other tensors stay as they are.
                From float64, torch may differ from numpy and jax in the last bit.
            overflow: "inf" or "saturate", for values that are too large for `dtype`. Without it,
                they are refused.
            slices: Load only a part of some tensors, as in `{"weight": (slice(0, 512),)}`.
                Steps must be positive. The whole checkpoint is still downloaded.
            mmap: With False, tensors on the CPU are ordinary owned memory and not a map.
            group: A torch.distributed process group, all of whose ranks make this call. Each
                reads a share, and they exchange the rest.
        """
        call = self._call(url, keywords)

        def prepare() -> Prepared[Checkpoint]:
            how = (framework, device, dtype, overflow, slices, mmap)
            return checkpoint_loader(self.settings, call, *how)

        return await self._load(prepare, url, group, keywords)

    async def load_into(
        self,
        target: Any,
        url: Location,
        *,
        strict: bool = True,
        prefix: str = "",
        rename: Rename | None = None,
        ignore: Iterable[str] = (),
        device: Any = "auto",
        dtype: Any = None,
        overflow: str | None = None,
        slices: Slices | None = None,
        group: Any = None,
        **keywords: Unpack[PullKeywords],
    ) -> LoadReport:
        """Pull a checkpoint, and copy it into a torch module, or a dict of tensors or arrays.

        Names, shapes and dtypes are all checked first: MismatchError holds every difference, names
        the likely `prefix` or `rename`, and leaves the target as it was. Damage and overflow are
        found while copying, so after those errors its values must not be used. `overflow` and the
        rest are as in `load_checkpoint`.

        A load hook that reads or changes the module's weights has them loaded before those checks.

        Tied tensors need only one of their names in the checkpoint, and equal values if it has
        several. Nothing may be left on the meta device, even with `strict=False`. BatchNorm's
        `num_batches_tracked`, the keys that a transformers model declares ignorable, and in a dict
        names like `_input` need not be in the checkpoint.

        Args:
            strict: With False, missing and unexpected names are reported and not raised.
            prefix: The start of the names that only one side has. If that is the checkpoint,
                tensors outside the prefix are left out.
            rename: A dict or a function from the checkpoint's names to new ones; None drops one.
            ignore: Globs of names, on either side, to neither load nor report.
            device: Where the module is to be. "auto" leaves it where it is, and puts one that was
                built on the meta device on the best device that there is.
            dtype: Allow floats to be rounded to this. Tensors on meta are made in it.
        """

        def prepare() -> Prepared[LoadReport]:
            from fetchd.loader.into import check_rules, load_entry_into, receiver_for
            from fetchd.loader.options import check_options

            rules = check_rules(strict, prefix, rename, ignore)
            options = check_options(dtype, overflow, slices)
            receiver = receiver_for(target, device)
            return functools.partial(load_entry_into, receiver, rules, options), True

        return await self._load(prepare, url, group, keywords)

    def watch(
        self, url: Location, *, interval: float = 5, into: Any = None, **keywords: Any
    ) -> Watcher:
        """`async for` over a source's versions: the current one, and then each new one.

        Each comes as `load_checkpoint` gives it, with that call's keywords except `group`. Versions
        that come and go while the caller is busy are skipped. A failed check is a warning.
        With `offline` it follows what others pull into the cache, and with `lock` the lock file.

        Args:
            interval: Seconds between checks.
            into: A model to update in place, with `load_into`'s keywords. It gets a version only
                once that is whole, checked and known to fit. The loop then gives reports.
                Its own load hooks run during that check, and may change it sooner.
            mutex: With `into`, an asyncio or threading lock to hold while the model changes.
        """
        lend = functools.partial(self._lend, url)
        return Watcher(lambda given: contextlib.nullcontext(lend(given)), interval, into, keywords)

    def _lend(self, url: Location, keywords: PullKeywords) -> Session:
        return Session(self.settings, self._dispatcher, self._call(url, keywords))

    async def load_pretrained(
        self, /, cls: Any, url: Location, *, device: Any = None, dtype: Any = None, **keywords: Any
    ) -> Any:
        """The model that `cls.from_pretrained` gives, downloaded and read by fetchd.

        `pull`'s keywords work here. All others go to `from_pretrained`, such as `num_labels`.

        transformers reads the weights itself for a quantized model or an adapter, and with
        `device_map`, `variant`, `gguf_file`, `use_safetensors` or `trust_remote_code`. It always
        uses torch's `weights_only` loader. Weights that fill no parameter raise MismatchError,
        and a missing part is a warning. With `trust_remote_code`, only transformers warns.

        Args:
            cls: A transformers class, such as AutoModelForCausalLM or BertModel.
            device: By default the CPU, as with `from_pretrained`. "auto" takes the best there is.
            dtype: By default the one that the model's config names, or else that of its weights.
        """
        ours = {n: keywords.pop(n) for n in keywords.keys() & PullKeywords.__optional_keys__}
        call = self._call(url, cast(PullKeywords, ours))
        blocking = functools.partial(off_loop, with_callers_gpu())

        def prepare() -> Any:
            from fetchd.loader.checkpoint import choose_framework

            choose_framework("torch", "cpu")  # Says what to install.
            from fetchd.loader.torch.pretrained import Pretrained

            return Pretrained(cls, device, dtype, keywords)

        return await self._loads.pretrained(call, await blocking(prepare), blocking)

    async def load_dataset(
        self,
        folder_url: Location,
        *,
        split: str = "train",
        name: str | None = None,
        images: Location | None = None,
        labels: Location | None = None,
        framework: str = "numpy",
        device: Any = "auto",
        **keywords: Unpack[PullKeywords],
    ) -> Dataset:
        """Pull the images and labels of MNIST or a relative, from a folder of IDX files.

        Images are as stored, so EMNIST's are transposed. Without `name`, the first of MNIST,
        QMNIST, EMNIST and KMNIST that the folder holds is taken.

        Args:
            split: "train" or "test".
            name: Which data set, in a folder that holds several: "qmnist", "emnist-letters"...
            images: With `labels`, a file's path in the folder, where it has no usual name.
            framework: With `device`, what the batches come as; see `load_checkpoint`.
        """
        blocking = with_callers_gpu()

        def prepare() -> Callable[[Entry, Entry], Dataset]:
            from fetchd.loader.checkpoint import choose_framework
            from fetchd.loader.dataset import Dataset

            return functools.partial(Dataset, framework=choose_framework(framework, device))

        make: Callable[[Entry, Entry], Dataset] = await off_loop(blocking, prepare)
        parts = {"images": images, "labels": labels}
        given = {part: os.fspath(path) for part, path in parts.items() if path is not None}
        entries = await pull_split(self.pull, os.fspath(folder_url), split, name, given, keywords)
        return await off_loop(make, *entries)

    async def _load(
        self,
        prepare: Callable[[], Prepared[T]],
        url: Location,
        group: Any,
        keywords: PullKeywords,
    ) -> T:
        blocking = functools.partial(off_loop, with_callers_gpu())
        result: T
        if group is None:
            load, copies = await blocking(prepare)
            call = self._call(url, keywords)
            async with shown(call.emit, "loading"):
                if copies:
                    result = await self._loads.copying(call, lambda got: blocking(load, got, None))
                else:
                    result = await blocking(load, await self._dispatcher.fetch_tensors(call), None)
            return result
        ranks = await blocking(_join, group)
        try:
            load, _ = await blocking(prepare)
            entry = await self._pull_to_load(url, keywords)
            if not await blocking(ranks.have_one_version, entry):
                # Some rank's copy is old, or the origin changed between their pulls.
                again: PullKeywords = {**keywords, "refresh": not keywords.get("offline")}
                entry = await self._pull_to_load(url, again)
                if not await blocking(ranks.have_one_version, entry):
                    raise _versions_differ(entry)
            result = await blocking(load, entry, ranks)
            await blocking(ranks.agree, None)
        except Exception as error:
            await blocking(ranks.fail, error)
            raise
        return result

    async def _pull_to_load(self, url: Location, keywords: PullKeywords) -> Entry:
        return await self._dispatcher.fetch_tensors(self._call(url, keywords))

    def _call(self, url: Location, keywords: PullKeywords) -> Call:
        request, cache_dir = request_for(url, keywords), keywords.get("cache_dir")
        cache = self._cache_at(cache_dir) if cache_dir else self.cache
        return Call(request, cache, self._listener(url, keywords))

    def _listener(self, url: Location, keywords: PullKeywords) -> OnEvent:
        wanted = keywords.get("progress")
        shows = self.settings.progress if wanted is None else wanted
        return keywords.get("on_event") or (Onlooker(os.fspath(url)) if shows else log_notices)

    def _cache_at(self, cache_dir: Location) -> Cache:
        return Cache(
            Path(os.path.abspath(local_path(cache_dir, "cache_dir"))), self.settings.max_size
        )


def _join(group: Any) -> Ranks:
    from fetchd.loader.torch.ranks import Ranks

    return Ranks(group)


def _versions_differ(entry: Entry) -> IntegrityError:
    return IntegrityError(
        f"The ranks hold different tensors for {entry.source}. Give them all the same source "
        "and selection, and let them reach the origin.",
        url=entry.source,
    )
