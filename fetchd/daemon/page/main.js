// Connects the daemon's replies and the address to the sections.

import { ask } from "page/api.js";
import { placeOf, redraw, showCheckpoints } from "page/checkpoints.js";
import { openDetails, refreshDetails } from "page/details.js";
import { find } from "page/dom.js";
import { poll } from "page/poll.js";
import { showPulls } from "page/pulls.js";
import { close, onNavigation, openId } from "page/route.js";
import { showMirror, showUse } from "page/totals.js";
import { showWatches } from "page/watches.js";

const ACTIVITY_PATIENCE_SECONDS = 3; // It is answered from memory, so longer means trouble.

let lastOpenId = null;
let lastDownload;

async function refreshCheckpoints() {
  const askedAt = performance.now();
  const listing = await ask("v1/checkpoints");
  refreshDetails(listing.checkpoints, askedAt);
  lastOpenId = openId();
  showCheckpoints(listing.checkpoints);
  showUse(listing);
}

async function refreshActivity() {
  const replies = ["v1/pulls", "v1/mirror"].map((path) => ask(path, ACTIVITY_PATIENCE_SECONDS));
  const [{ pulls, watches }, mirror] = await Promise.all(replies);
  showPulls(pulls);
  showWatches(watches);
  showMirror(mirror);
  const download = pulls.find((pull) => pull.outcome === "downloaded")?.id ?? null;
  if (lastDownload !== undefined && download !== lastDownload) listSoon();
  lastDownload = download;
}

function navigate() {
  openDetails();
  redraw();
  const place = placeOf(openId() ?? lastOpenId);
  if (openId()) find("#details-title").focus();
  else if (lastOpenId) place.focus({ preventScroll: true });
  if (place.href) place.scrollIntoView({ block: "nearest" });
  lastOpenId = openId();
}

history.scrollRestoration = "manual"; // The list's layout changes as the details come and go.
onNavigation(navigate);
find("#back").addEventListener("click", close);
addEventListener("keydown", ({ key, target }) => {
  if (key === "Escape" && openId() && !target.value) close(); // In a filter, it clears that first.
});

navigate();
poll(refreshActivity, { leastMs: 1000, mostMs: 1000 });
const listSoon = poll(refreshCheckpoints, { leastMs: 2000, mostMs: 15000 });
