// The open checkpoint, beside the list. If it was the current version, it follows each new one.

import { ask } from "page/api.js";
import { tagsOf } from "page/checkpoints.js";
import { showContents } from "page/contents.js";
import { element, find, update } from "page/dom.js";
import { breakable, exactly, prose, tags, when } from "page/parts.js";
import { openId, replaceOpenId } from "page/route.js";
import { number, size } from "page/words.js";

let listing = [];
let loading = null; // The id of the request that is under way.
let shown = null; // The checkpoint on display.

/** Called at each navigation, so that nothing of the last checkpoint shows under a new address. */
export function openDetails() {
  [shown, loading] = [null, null];
  find("#details").hidden = !openId();
  showContents(null);
  draw("Loading…");
  if (openId()) load(openId());
}

/** Called with each listing, which also tries a load again that has failed. */
export function refreshDetails(checkpoints, askedAt) {
  listing = checkpoints;
  if (!openId() || loading) return;
  if (!shown) return load(openId());
  if (askedAt < shown.loadedAt) return;
  const listed = listing.find((each) => each.id === shown.id);
  Object.assign(shown, listed ?? { current: false }, { isRemoved: !listed });
  const arrived = currentVersionsOf(shown).find((each) => !shown.peers.includes(each.id));
  if (shown.follows && !shown.current && arrived) {
    replaceOpenId(arrived.id);
    load(arrived.id);
  } else {
    draw(remarkOn(shown));
  }
}

async function load(id) {
  loading = id;
  const reply = await ask(`v1/checkpoints/${id}`).catch((error) => error);
  if (loading !== id) return;
  loading = null;
  if (reply instanceof Error) {
    return draw(
      reply.code === "not-found" ? "This checkpoint is not in the cache." : prose(reply.message),
    );
  }
  const { tensors, tensor_names, ...checkpoint } = reply;
  const isNewVersion = Boolean(shown);
  showContents(reply, isNewVersion);
  shown = {
    ...checkpoint,
    follows: isNewVersion || checkpoint.current,
    // What is current alongside it, such as another choice of files, is no newer version.
    peers: checkpoint.current ? currentVersionsOf(checkpoint).map((each) => each.id) : [],
    loadedAt: performance.now(),
  };
  draw(remarkOn(shown));
}

function currentVersionsOf(checkpoint) {
  const askedFor = ({ format, include, exclude }) => JSON.stringify([format, include, exclude]);
  return listing
    .filter((each) => each.current && each.source === checkpoint.source)
    .filter((each) => each.id !== checkpoint.id && askedFor(each) === askedFor(checkpoint));
}

function remarkOn(checkpoint) {
  if (checkpoint.current) return null;
  const [current] = currentVersionsOf(checkpoint);
  return [
    checkpoint.isRemoved ? "This checkpoint has been removed. " : "This is an old version. ",
    current && element("a", { href: `#${current.id}` }, "Open the current one"),
  ];
}

function draw(remark) {
  const named = shown ?? listing.find((each) => each.id === openId());
  const labels = named && !named.isRemoved ? tagsOf(named) : [];
  update(
    find("#details-title"),
    breakable(named?.source ?? `Checkpoint ${openId()}`),
    tags(labels),
  );
  update(find("#remark"), remark);
  update(find("#facts"), shown && factsOf(shown));
}

function factsOf(checkpoint) {
  const { format, source_format: from, parameter_count: parameters, commit } = checkpoint;
  const code = (text) => text && element("span", { class: "id" }, text);
  const facts = {
    Id: code(checkpoint.id),
    Commit: code(commit),
    Size: size(checkpoint.size),
    Parameters: parameters && number(parameters),
    Format:
      format === "original"
        ? from || "No tensors that fetchd can read, only files"
        : `${format}, made from ${from}`,
    Only: code(checkpoint.include.join(", ")),
    Except: code(checkpoint.exclude.join(", ")),
    Fetched: exactly(checkpoint.created_at),
    "Last used": when(checkpoint.last_used),
    Path: code(checkpoint.path),
  };
  return Object.entries(facts)
    .filter(([, value]) => value)
    .map(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]);
}
