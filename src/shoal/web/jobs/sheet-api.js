// The routes of sheets' jobs.

import { call, get, saveAs } from "../shared/api.js";

export const SHEET_TYPES = ".csv,.tsv,.tab,.txt,.xlsx,.xlsm";
const MAX_BYTES = 50e6;

export const sheetPath = (id) => `dashboard/sheets/${encodeURIComponent(id)}`;

function send(file, path, method) {
  // The server would refuse it too, but a browser may take an early refusal for a broken connection.
  if (file.size > MAX_BYTES) throw new Error(`${file.name} is over ${MAX_BYTES / 1e6} MB; split it, or use \`shoal batch\``);
  return get(`${path}?${new URLSearchParams({ name: file.name })}`, { method, body: file });
}

export const upload = (file) => send(file, "dashboard/sheets", "POST");
export const replaceFile = ({ id }, file) => send(file, `${sheetPath(id)}/file`, "PUT");
export const start = ({ id, task }, options) => get(`${sheetPath(id)}/start`, { json: { task, ...options } });
export const pause = ({ id }) => get(`${sheetPath(id)}/pause`, { method: "POST" });
export const remove = ({ id }) => call(sheetPath(id), { method: "DELETE" });

export async function download({ id, name, task }, suffix) {
  const blob = await (await call(`${sheetPath(id)}/output${suffix}`)).blob();
  saveAs(blob, `${name.replace(/\.[^.]*$/, "")}-${task.choices.length ? "labelled" : "answered"}${suffix}`);
}
