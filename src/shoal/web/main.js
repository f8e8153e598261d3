// Switches between the views, and gives each the server's state once a second.

import { get } from "./api.js";
import * as chat from "./chat.js";
import * as cluster from "./cluster.js";
import { $, counted, notify, on } from "./dom.js";
import * as engine from "./engine.js";
import * as jobs from "./jobs.js";
import * as models from "./models.js";

const views = { chat, engine, cluster, models, jobs };

function route() {
  const current = Object.hasOwn(views, location.hash.slice(1)) ? location.hash.slice(1) : "chat";
  for (const name in views) {
    $(`#${name}-view`).hidden = name !== current;
    $(`nav [href="#${name}"]`).ariaCurrent = name === current ? "page" : null;
  }
}

function setTheme(theme) {
  document.documentElement.dataset.theme = $("#theme").value = theme;
  localStorage.setItem("shoal.theme", theme);
}

// Listing the models reads files, so it is done only now and then, or when the loaded ones change.
let catalog = { models: [], loaded: null, at: 0 };

async function poll() {
  let status = "The server doesn't answer";
  try {
    const state = await get("dashboard/state");
    const loaded = state.models.map((model) => model.name).join();
    if (loaded !== catalog.loaded || Date.now() - catalog.at > 30_000) {
      catalog = { ...(await get("api/tags")), loaded, at: Date.now() };
    }
    const outage = state.models.find((model) => model.outage)?.outage;
    status = outage ?? (state.loading.length ? "Loading" : `${counted(state.models.length, "model")} loaded`);
    for (const view of Object.values(views)) view.update({ ...state, catalog: catalog.models });
  } finally {
    if ($("#status").textContent !== status) $("#status").textContent = status;
    setTimeout(() => poll().catch(console.warn), 1000);
  }
}

addEventListener("hashchange", route);
on("#theme", "change", ({ target }) => setTheme(target.value));
on("#notice button", "click", () => notify(""));
route();
setTheme(localStorage.getItem("shoal.theme") ?? "");
poll().catch(console.warn);
