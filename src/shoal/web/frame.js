// The frame around the views: navigation, the theme, the dialog for the API key, toasts and the offline banner.

import { Chat } from "./chat/view.js";
import { Cluster } from "./cluster/view.js";
import { Engine } from "./engine/view.js";
import { Jobs } from "./jobs/view.js";
import { Models } from "./models/view.js";
import { ignoreRepeatedClicks, toasts } from "./shared/actions.js";
import { Button, Dialog, Field, Icon } from "./shared/components.js";
import { counted } from "./shared/format.js";
import { isOnline, keyRequest, poll, serverState, submitKey } from "./shared/server.js";
import { html, link, render, route, useLayoutEffect, useRef, useState } from "./shared/ui.js";

const VIEWS = {
  chat: { title: "Chat", icon: "message-square", View: Chat },
  models: { title: "Models", icon: "boxes", View: Models },
  jobs: { title: "Jobs", icon: "table-2", View: Jobs },
  engine: { title: "Engine", icon: "activity", View: Engine },
  cluster: { title: "Cluster", icon: "network", View: Cluster },
};
const THEMES = {
  "": { name: "automatic", icon: "sun-moon", next: "light" },
  light: { name: "light", icon: "sun", next: "dark" },
  dark: { name: "dark", icon: "moon", next: "" },
};

/** Every view stays mounted, so that switching views loses no streaming reply or half-filled form. */
function Frame() {
  const [state, online, keyNeeded, { view, param }] = [serverState.use(), isOnline.use(), keyRequest.use(), route.use()];
  const defaultView = useRef();
  if (state) defaultView.current ??= state.catalog.length || state.loading.length ? "chat" : "models";
  const current = Object.hasOwn(VIEWS, view) ? view : defaultView.current;
  const isOffline = !online && !keyNeeded;
  useLayoutEffect(() => {
    document.title = current ? `${VIEWS[current].title} · Shoal` : "Shoal";
  }, [current]);
  return html`
    <header>
      <span class="brand"><img src="web/icon.svg" alt="" width="26" height="26" />Shoal</span>
      <nav aria-label="Views">
        ${Object.entries(VIEWS).map(([name, { title, icon }]) => html`
          <a href=${link(name)} aria-current=${name === current ? "page" : undefined}><${Icon} name=${icon} />${title}</a>`)}
      </nav>
      <${Status} state=${state} isOffline=${isOffline} />
      <${Theme} />
    </header>
    <main class=${isOffline ? "stale" : ""}>
      ${isOffline && html`
        <div id="offline" role="alert"><${Icon} name="unplug" />The server doesn't answer. This page will reconnect by itself.</div>`}
      ${state && Object.entries(VIEWS).map(([name, { View }]) => html`
        <div key=${name} id="${name}-view" class="view" hidden=${name !== current}>
          <${View} state=${state} isActive=${name === current} param=${name === view ? param : ""} />
        </div>`)}
      <${Toasts} />
    </main>
    ${keyNeeded && html`<${KeyDialog} key=${keyNeeded.promise} wasWrong=${keyNeeded.wasWrong} />`}`;
}

function Status({ state, isOffline }) {
  const outage = state?.models.find((model) => model.outage)?.outage;
  const [tone, text] = isOffline ? ["bad", "Offline"]
    : !state ? ["", "Connecting"]
    : outage ? ["bad", "A model is waiting for a node"]
    : state.loading.length ? ["warning", "Loading a model"]
    : [state.models.length ? "good" : "", `${counted(state.models.length, "model")} loaded`];
  return html`<span id="status" class=${tone} role="status" title=${outage}>${text}</span>`;
}

function Theme() {
  const [theme, setTheme] = useState(() => localStorage.getItem("shoal.theme") ?? "");
  const { name, icon, next } = THEMES[theme] ?? THEMES[""];
  useLayoutEffect(() => {
    document.documentElement.dataset.theme = theme;
  }, [theme]);
  function change() {
    setTheme(next);
    localStorage.setItem("shoal.theme", next);
  }
  return html`<${Button} kind="plain" icon=${icon} label="Theme: ${name}" data-repeats onClick=${change} />`;
}

const Toasts = () => html`
  <div id="toasts" aria-live="polite">
    ${toasts.use().map(({ id, message, action, close }) => html`
      <div key=${id} class="toast">
        <span>${message}</span>
        ${action && html`<${Button} kind="small" onClick=${() => (close(), action.run())}>${action.label}<//>`}
        <${Button} kind="small plain" icon="x" label="Dismiss" onClick=${close} />
      </div>`)}
  </div>`;

function KeyDialog({ wasWrong }) {
  function submit(event) {
    event.preventDefault();
    submitKey(event.target.key.value.trim());
  }
  return html`
    <${Dialog} title="Connect to this server">
      <p class=${wasWrong ? "bad" : "muted"}>${wasWrong ? "That key is wrong. Try again." : "This server needs its API key."}</p>
      <form class="stack" onSubmit=${submit}>
        <${Field} label="API key"><input name="key" type="password" autocomplete="current-password" required autofocus /><//>
        <${Button} type="submit" kind="primary">Connect<//>
      </form>
    <//>`;
}

ignoreRepeatedClicks();
render(html`<${Frame} />`, document.querySelector("#app"));
poll();
