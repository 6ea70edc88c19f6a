// The open checkpoint's files and tensors.

import { element, find, update } from "page/dom.js";
import { List, matching } from "page/list.js";
import { breakable, prose } from "page/parts.js";
import { number, size } from "page/words.js";

const FIRST_FILES = 8;

const row = (name, ...cells) =>
  element(
    "tr",
    {},
    element("td", {}, breakable(name)),
    cells.map((text) => element("td", {}, element("span", {}, text))),
  );
const fileList = new List(find("#files"), ([name, bytes]) =>
  row(name, bytes === undefined ? "" : size(bytes)),
);
const tensorList = new List(find("#tensors"), ({ name, dtype, shape }) =>
  row(name, dtype, `[${shape.join(", ")}]`),
);
const filter = find("#tensors input");
let tensors = [];

/** A new version keeps the filter, if that still finds some. */
export function showContents(checkpoint, isNewVersion = false) {
  const files = checkpoint ? filesOf(checkpoint) : [];
  tensors = (checkpoint?.tensor_names ?? []).map((name) => {
    const { dtype, shape } = checkpoint.tensors[name];
    return { name, dtype, shape, text: `${name} ${dtype}`.toLowerCase() };
  });
  if (!(isNewVersion && matching(tensors, filter.value).length)) {
    filter.value = "";
    fileList.shorten();
    tensorList.shorten();
  }
  find("#files").hidden = !files.length;
  find("#tensors").hidden = !checkpoint?.tensor_count;
  filter.hidden = !tensors.length;
  fileList.show(files, FIRST_FILES);
  showTensors();
  if (checkpoint && !tensors.length) {
    const advice = `They are packed. \`fetchd show ${checkpoint.id}\` lists them.`;
    update(find("#tensors .summary"), prose(advice));
  }
}

function filesOf({ format, files, digests }) {
  const names = new Set([
    ...Object.keys(format === "original" ? digests : {}),
    ...Object.keys(files),
  ]);
  return [...names].map((name) => [name, digests[name]?.size]);
}

function showTensors() {
  const shown = matching(tensors, filter.value);
  const part =
    shown.length < tensors.length && `${shown.length ? number(shown.length) : "None"} of `;
  tensorList.show(shown);
  find("#tensors table").hidden = !shown.length;
  update(find("#tensors .summary"), part, number(tensors.length));
}

filter.addEventListener("input", () => {
  tensorList.shorten();
  showTensors();
});
