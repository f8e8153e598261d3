import { Button } from "../shared/components.js";
import { html, useState } from "../shared/ui.js";

const CONFIRM_MS = 1500;

async function copy(text) {
  if (isSecureContext) return navigator.clipboard.writeText(text);
  // A page that came from another machine over plain HTTP has no `navigator.clipboard`.
  document.addEventListener("copy", (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  }, { once: true });
  document.execCommand("copy");
}

export function CopyButton({ label, text }) {
  const [isCopied, setCopied] = useState(false);
  async function click() {
    await copy(text);
    setCopied(true);
    setTimeout(() => setCopied(false), CONFIRM_MS);
  }
  return html`<${Button} kind="small plain" icon=${isCopied ? "check" : "copy"} label=${isCopied ? "Copied" : label} onClick=${click} />`;
}
