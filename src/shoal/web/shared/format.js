// Numbers as people read them.

export const number = (value) => Math.round(value).toLocaleString("en");

/** To three figures or so: 0.25, 12.3, 1,204. */
export const figure = (value) => (value >= 100 ? number(value) : value.toLocaleString("en", { maximumFractionDigits: value < 1 ? 2 : 1 }));

export const percent = (fraction) => `${Math.round(100 * fraction)}%`;

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function bytes(size) {
  if (size >= 1e9) return `${(size / 1e9).toFixed(1)} GB`;
  return size >= 1e6 ? `${number(size / 1e6)} MB` : `${number(Math.ceil(size / 1e3))} kB`;
}

export function duration(seconds) {
  if (seconds < 1) return `${figure(seconds * 1000)} ms`;
  if (seconds < 100) return `${figure(seconds)} s`;
  return seconds < 6000 ? `${number(seconds / 60)} min` : `${figure(seconds / 3600)} h`;
}
