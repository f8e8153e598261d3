// A bar for each request of the last minute, divided into its wait, its prefill and its decode.

import { duration, number } from "../shared/format.js";
import { html } from "../shared/ui.js";
import { SECONDS } from "./samples.js";

const PHASES = { wait: "submitted", prefill: "began", decode: "first_token" }; // and the time at which each starts

export function Timelines({ requests, now }) {
  const recent = requests.filter((each) => !each.ended || now - each.ended < SECONDS).reverse();
  const span = Math.min(SECONDS, Math.max(5, ...recent.map((each) => now - each.submitted)));
  return html`
    <section class="card stack tight" id="timelines">
      <div class="row wrap">
        <h2>Requests</h2>
        <span class="legend quiet">${Object.keys(PHASES).map((phase) => html`<span><i class=${phase} />${phase}</span>`)}</span>
      </div>
      ${recent.length ? html`
        <div class="quiet">
          <div class="timeline"><span>tokens in → out</span><div class="row"><span>${number(span)} s ago</span>now</div></div>
          ${recent.map((request) => html`<${Timeline} key=${request.number} request=${request} now=${now} span=${span} />`)}
        </div>` : html`<p class="quiet">No request in the last minute. Each will show here as it waits, reads its prompt and answers.</p>`}
    </section>`;
}

function Timeline({ request, now, span }) {
  const starts = Object.entries(PHASES).map(([phase, key]) => [phase, request[key]]).filter(([, time]) => time);
  const phases = starts.map(([phase, from], index) => ({ phase, from, to: starts[index + 1]?.[1] ?? (request.ended || now) }));
  const summary = phases.map(({ phase, from, to }) => `${phase} ${duration(to - from)}`).join(", ");
  const place = (time) => 100 * Math.max(0, 1 - (now - time) / span);
  return html`
    <div class="timeline" title=${summary}>
      <span>#${request.number} · ${number(request.prompt_tokens)} → ${number(request.generated_tokens)} ${request.outcome !== "done" && request.outcome}</span>
      <div class="track" role="img" aria-label=${summary}>
        ${phases.filter(({ to }) => to > now - span).map(({ phase, from, to }) =>
          html`<i class=${phase} style=${{ left: `${place(from)}%`, width: `${place(to) - place(from)}%` }} />`)}
      </div>
    </div>`;
}
