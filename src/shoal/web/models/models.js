// The models view: what is downloaded, loaded and loading.

import { call } from "./api.js";
import { download } from "./cluster.js";
import { $, bytes, make, on, show } from "./dom.js";

// A request with no prompt only loads, or with a `keep_alive` of 0 unloads.
const setLoaded = (model, isLoaded) => call("api/generate", { json: { model, keep_alive: isLoaded ? -1 : 0 } });

export function update({ models, catalog, loading, downloads, allows_downloads }) {
  const card = ({ name, size, details }) => {
    const isLoaded = models.some((model) => model.name === name);
    const isLoading = loading.includes(name);
    const verb = isLoaded ? "Unload" : "Load";
    return make(
      "div.card", {},
      make("div.row", {}, make("h3", {}, name), make("span.badge", {}, isLoaded ? "loaded" : isLoading ? "loading" : "on disk")),
      make(
        "div.row", {},
        make("p.quiet", {}, details && [details.family, details.parameter_size, details.quantization_level, bytes(size)].join(" · ")),
        !isLoading && make("button", { type: "button", "data-key": name, "aria-label": `${verb} ${name}`, onclick: () => setLoaded(name, !isLoaded) }, verb),
      ),
    );
  };
  const all = [...catalog, ...loading.filter((name) => !catalog.some((each) => each.name === name)).map((name) => ({ name }))];
  $("#download").hidden = !allows_downloads;
  show($("#downloads"), downloads.map(download));
  show($("#model-list"), all.length ? all.map(card) : make("p.empty", {}, "No model is here. Fetch one with shoal pull."));
}

on("#download", "submit", ({ target }) => setLoaded(target.elements.id.value.trim(), true));
