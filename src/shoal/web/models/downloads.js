// Downloads that are under way, and those that failed or were cancelled.

import { Badge, Button, Notice, Progress } from "../shared/components.js";
import { bytes, duration } from "../shared/format.js";
import { html, useRef } from "../shared/ui.js";
import { isUnderWay, tell } from "./commands.js";

const RATE_MS = 10_000; // over which the speed is measured

export const Downloads = ({ downloads }) => downloads.length > 0 && html`
  <section class="stack" id="downloads">
    <h2>Downloads</h2>
    <ul class="card rows">${downloads.map((download) => html`<${Download} key=${download.name} download=${download} />`)}</ul>
  </section>`;

/** Bytes a second, or 0 until that is known. */
function useRate({ phase, done }) {
  const samples = useRef([]);
  const now = performance.now();
  samples.current = phase === "downloading" ? [...samples.current.filter(({ at }) => now - at < RATE_MS), { at: now, done }] : [];
  const [first] = samples.current;
  return first && now - first.at > 500 ? (1000 * (done - first.done)) / (now - first.at) : 0;
}

function Download({ download }) {
  const { name, phase, done, total, error, can_cancel } = download;
  const [rate, isOn] = [useRate(download), isUnderWay(download)];
  const facts = phase === "checking" ? ["Checking that it can run here"] : [
    total > 0 && `${bytes(done)} of ${bytes(total)}`,
    ...(rate > 0 ? [`${bytes(rate)}/s`, `${duration(Math.ceil((total - done) / rate))} left`] : []),
  ];
  const [verb, icon, text] = isOn ? ["cancel", "x", "Cancel"] : ["download", "rotate-ccw", phase === "failed" ? "Try again" : "Resume"];
  return html`
    <li>
      <div class="about">
        <div class="buttons">
          <h3>${name}</h3>
          ${!isOn && html`<${Badge} tone=${error ? "bad" : ""}>${error ? "Failed" : "Cancelled"}<//>`}
        </div>
        <p class="quiet">${facts.filter(Boolean).join(" · ")}</p>
      </div>
      ${can_cancel && html`
        <div class="buttons">
          <${Button} kind="small" icon=${icon} label="${text}: ${name}" onClick=${() => tell(verb, name)}>${text}<//>
          ${!isOn && html`<${Button} kind="small plain" label="Dismiss ${name}" onClick=${() => tell("dismiss", name)}>Dismiss<//>`}
        </div>`}
      ${isOn && html`<${Progress} label="Download of ${name}" done=${done} total=${total} />`}
      <${Notice}>${error}<//>
    </li>`;
}
