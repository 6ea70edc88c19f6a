// Numbers, sizes and times, as people say them.

const LONGEST_LIST = 100; // Characters.
const UNITS = [
  ["day", 86400],
  ["hour", 3600],
  ["minute", 60],
  ["second", 1],
];

export const number = new Intl.NumberFormat("en").format;
export const count = (amount, noun, plural = "s") =>
  `${number(amount)} ${noun}${amount === 1 ? "" : plural}`;

export function size(bytes) {
  if (bytes < 1000) return `${Math.round(bytes)} B`;
  const power = Math.min(5, Math.floor(Math.log10(bytes / 0.99995) / 3)); // No "1000.0 kB".
  return `${(bytes / 1000 ** power).toFixed(1)} ${"kMGTP"[power - 1]}B`;
}

export function duration(seconds) {
  const [unit, length] = UNITS.find(([, length]) => seconds >= length) ?? UNITS.at(-1);
  return count(Math.max(1, Math.round(seconds / length)), unit);
}

export const ago = (seconds) => (seconds < 10 ? "just now" : `${duration(seconds)} ago`);

function listed(names) {
  const all = names.join(", ");
  return all.length > LONGEST_LIST ? `${all.slice(0, LONGEST_LIST)}…` : all;
}

/** What tells the selections of one source apart. */
export const labelsOf = ({ format, include, exclude, file_globs: fileGlobs }) =>
  [
    format !== "npz" && (format === "original" ? "original files" : format),
    include.length && `only ${listed(include)}`,
    exclude.length && `except ${listed(exclude)}`,
    ...Object.entries(fileGlobs).map(([flag, globs]) => globs.length && `${flag} ${listed(globs)}`),
  ].filter(Boolean);
