// What the view asks of the server, and the buttons that several of its parts have.

import { toast } from "../shared/actions.js";
import { call } from "../shared/api.js";
import { Badge, Button } from "../shared/components.js";
import { percent } from "../shared/format.js";
import { link } from "../shared/route.js";
import { refresh } from "../shared/server.js";
import { html } from "../shared/ui.js";

export async function command(verb, name) {
  await call(`dashboard/models/${verb}`, { json: { name } });
  await refresh();
}

/** For a button with no place of its own for an error. */
export const tell = (verb, name) => command(verb, name).catch((error) => toast(error.message));

export const isUnderWay = (download) => download?.phase === "checking" || download?.phase === "downloading";

/** The model starts to load while the first message is typed. The chat reports a failure when that is sent. */
export const ChatButton = ({ name, kind = "" }) => html`
  <${Button} kind="small ${kind}" icon="message-square" href=${link("chat", name)} label="Chat with ${name}"
    onClick=${() => command("load", name).catch(() => {})}>Chat<//>`;

const Fit = ({ fits, isEstimate }) =>
  html`<${Badge} tone=${fits ? "good" : "warm"}>${fits ? (isEstimate ? "Should fit" : "Fits") : "Too large"}<//>`;

/** The next step for a model of the hub: to download it, to cancel that, or to chat. It is one button until the last, to keep the focus. */
export function GetButton({ name, file, fits, state, overview }) {
  const stored = file && overview.stored.find((each) => each.file === file);
  if (stored) return stored.generates ? html`<${ChatButton} name=${stored.name} kind="primary" />` : null;
  if (!state.allows_downloads) return null;
  const download = state.downloads.find((each) => each.name === name);
  if (isUnderWay(download)) {
    return html`
      <${Button} kind="small" icon="x" label="Cancel ${name}" onClick=${() => tell("cancel", name)}>
        Cancel${download.total > 0 && ` at ${percent(download.done / download.total)}`}
      <//>`;
  }
  return html`
    <${Button} kind="small ${fits ? "primary" : ""}" icon="download" label="Download ${name}" onClick=${() => tell("download", name)}>Download<//>`;
}

/** Beside the button, since the list of downloads and its reasons may be scrolled out of sight. */
export function Standing({ name, file, fits, isEstimate, state, overview }) {
  if (file && overview.stored.some((each) => each.file === file)) return html`<${Badge} tone="accent">Downloaded<//>`;
  if (state.downloads.some((each) => each.name === name && each.phase === "failed")) return html`<${Badge} tone="bad">Failed, see above<//>`;
  return html`<${Fit} fits=${fits} isEstimate=${isEstimate} />`;
}
