// A chat's settings. Each is kept as the text of its field, and is the model's own while that is empty.

import { useAction } from "../shared/actions.js";
import { Button, Dialog, Field, Notice } from "../shared/components.js";
import { html, useState } from "../shared/ui.js";
import { setDefaultSettings } from "./database.js";

const NUMBERS = {
  temperature: { label: "Temperature", min: 0, max: 100, step: "any" },
  top_p: { label: "Top-p", min: 0, max: 1, step: "any" },
  top_k: { label: "Top-k", min: 0 },
  min_p: { label: "Min-p", min: 0, max: 1, step: "any" },
  max_tokens: { label: "Max tokens", min: 1, placeholder: "no limit" },
  seed: { label: "Seed", placeholder: "random" },
};
const EFFORTS = { "": "The model's default", none: "Off", low: "Low", medium: "Medium", high: "High" };

export function Settings({ settings, onSave, onClose }) {
  const [first] = useState(settings);
  const save = useAction(({ target }) => {
    const { isDefault, ...chosen } = Object.fromEntries(new FormData(target));
    onSave(chosen);
    try {
      if (isDefault) setDefaultSettings(chosen);
    } catch {
      throw new Error("This chat has the settings, but new chats won't, since the browser's storage is full. Delete some old chats.");
    }
    onClose();
  });
  return html`
    <${Dialog} title="This chat's settings" onClose=${onClose}>
      <form id="chat-settings" class="stack" onSubmit=${save.run} onInput=${save.clear}>
        <${Field} label="System message"><textarea name="system" rows="4" defaultValue=${first.system} autofocus /><//>
        <div class="numbers">
          ${Object.entries(NUMBERS).map(([name, { label, ...limits }]) => html`
            <${Field} label=${label}><input name=${name} type="number" placeholder="default" defaultValue=${first[name]} ...${limits} /><//>`)}
        </div>
        <${Field} label="Reasoning" hint="For models that think before they answer.">
          <select name="reasoning_effort">
            ${Object.entries(EFFORTS).map(([value, name]) => html`
              <option value=${value} defaultSelected=${value === first.reasoning_effort}>${name}</option>`)}
          </select>
        <//>
        <${Notice}>${save.error}<//>
        <div class="row">
          <label class="buttons"><input name="isDefault" type="checkbox" />Use for new chats too</label>
          <${Button} type="submit" kind="primary">Save<//>
        </div>
      </form>
    <//>`;
}
