// The batch jobs view.

import { call, get } from "./api.js";
import { $, counted, make, notify, number, on, progress, show } from "./dom.js";

const ENDPOINT = /"url"\s*:\s*"(\/v1\/(?:chat\/completions|completions|embeddings|responses))"/;
const PREVIEW_ROWS = 20;

export function update({ batches }) {
  show($("#job-list"), batches.length ? batches.map(card) : make("p.empty", {}, "No job yet."));
}

function card({ id, status, model, metadata, created_at, errors, request_counts, output_file_id, error_file_id }) {
  const { total, completed, failed } = request_counts;
  const button = (label, onclick) => make("button", { type: "button", "data-key": id + label, onclick }, label);
  return make(
    "div.card.job", {},
    make("div.row", {}, make("h3", {}, metadata?.name ?? id), make(`span.badge.${status}`, {}, status.replace("_", " "))),
    make("p.quiet", {}, [model, new Date(created_at * 1000).toLocaleString()].filter(Boolean).join(" · ")),
    total > 0 && [
      progress("Rows", completed + failed, total),
      make("p", {}, `${number(completed)} of ${counted(total, "row")} done`, failed > 0 && make("span.bad", {}, `, ${number(failed)} failed`)),
    ],
    errors?.data.map((error) => make("p.bad", {}, error.message)),
    make(
      "div.buttons", {},
      ["validating", "in_progress"].includes(status) && button("Cancel", () => call(`v1/batches/${id}/cancel`, { method: "POST" })),
      (output_file_id || error_file_id) && button("View", () => preview([error_file_id, output_file_id].filter(Boolean))),
      output_file_id && button("Download results", () => save(output_file_id, `${id}_output.jsonl`)),
      error_file_id && button("Download errors", () => save(error_file_id, `${id}_error.jsonl`)),
    ),
  );
}

async function preview(ids) {
  const texts = await Promise.all(ids.map(async (id) => (await call(`v1/files/${id}/content`, { headers: { Range: "bytes=0-999999" } })).text()));
  const rows = texts.flatMap((text) => text.split("\n").slice(0, -1).slice(0, PREVIEW_ROWS)).map((line) => JSON.parse(line));
  $("#results dl").replaceChildren(...rows.flatMap(({ custom_id, response, error }) => {
    const choice = response?.body.choices?.[0];
    const answer = error?.message ?? choice?.message?.content ?? choice?.text ?? JSON.stringify(response.body).slice(0, 500);
    return [make("dt", {}, String(custom_id ?? "no id")), make(error ? "dd.bad" : "dd", {}, answer)];
  }));
  $("#results").showModal();
}

async function save(id, name) {
  const href = URL.createObjectURL(await (await call(`v1/files/${id}/content`)).blob());
  make("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

on("#results button", "click", () => $("#results").close());
on("#upload", "submit", async ({ target }) => {
  const body = new FormData(target);
  const [file, button] = [body.get("file"), target.querySelector("button")];
  body.set("purpose", "batch");
  notify("");
  button.disabled = true;
  try {
    const endpoint = ENDPOINT.exec(await file.slice(0, 1 << 20).text())?.[1] ?? "/v1/chat/completions";
    const { id } = await get("v1/files", { method: "POST", body });
    await call("v1/batches", { json: { input_file_id: id, endpoint, metadata: { name: file.name } } });
    target.reset();
  } finally {
    button.disabled = false;
  }
});
