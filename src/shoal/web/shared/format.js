// Formats numbers and times for display.

export const number = (value) => Math.round(value).toLocaleString("en");

/** About three significant digits: 0.25, 12.3, 1,204. */
export const decimal = (value) => (value >= 100 ? number(value) : value.toLocaleString("en", { maximumFractionDigits: value < 1 ? 2 : 1 }));

export const percent = (fraction) => `${Math.round(100 * fraction)}%`;

/** A count with its noun: "1 row", "2,000 rows". */
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function bytes(size) {
  if (size >= 1e9) return `${(size / 1e9).toFixed(1)} GB`;
  return size >= 1e6 ? `${number(size / 1e6)} MB` : `${number(Math.ceil(size / 1e3))} kB`;
}

export function duration(seconds) {
  if (seconds < 1) return `${decimal(seconds * 1000)} ms`;
  if (seconds < 100) return `${decimal(seconds)} s`;
  return seconds < 6000 ? `${number(seconds / 60)} min` : `${decimal(seconds / 3600)} h`;
}

export const dateTime = (unixSeconds) => new Date(unixSeconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
