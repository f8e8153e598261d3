// The last minute of each model's counters, from which the plots take their rates.

export const SECONDS = 60;

const samples = new Map(); // by model, oldest first

/** Adds the server's latest state, once. A model that has loaded again, here or on a new server, starts afresh. */
export function record({ models, now }) {
  for (const name of samples.keys()) if (!models.some((model) => model.name === name)) samples.delete(name);
  for (const { requests, ...model } of models) {
    const kept = (samples.get(model.name) ?? []).filter((each) => each.loaded_at === model.loaded_at && now - each.now < SECONDS + 2);
    if (!kept.length || now > kept.at(-1).now) samples.set(model.name, [...kept, { ...model, now }]);
  }
}

export const samplesOf = (name) => samples.get(name);

/** How much one counter grew for each unit of another between two samples, or null if that other stood still. */
export const ratio = (top, bottom) => (from, to) => (to[bottom] > from[bottom] ? (to[top] - from[top]) / (to[bottom] - from[bottom]) : null);
