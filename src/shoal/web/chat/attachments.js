// Pictures and text files in a question.

import { Button, Icon } from "../shared/components.js";
import { bytes } from "../shared/format.js";
import { html } from "../shared/ui.js";

const LONGEST_SIDE = 1536; // pixels; a phone's photograph has far more than a model reads
const MAX_TEXT_BYTES = 4e6; // about a million tokens

/** What a file adds to a question: `{pictures, files}`. */
export async function readAttachment(file) {
  if (file.type.startsWith("image/") && file.type !== "image/svg+xml") return { pictures: [await readPicture(file)], files: [] };
  return { pictures: [], files: [{ name: file.name, text: await readText(file) }] };
}

async function readPicture(file) {
  const image = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not a picture that this browser reads. Use PNG, JPEG or WebP.`);
  });
  const scale = Math.min(1, LONGEST_SIDE / Math.max(image.width, image.height));
  const [width, height] = [Math.ceil(image.width * scale), Math.ceil(image.height * scale)];
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white" });
  context.fillRect(0, 0, width, height);
  context.drawImage(image, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

async function readText(file) {
  const content = await file.slice(0, MAX_TEXT_BYTES).arrayBuffer().catch(() => {
    throw new Error(`${file.name} can't be read. If it is a folder, attach the files in it.`);
  });
  const text = decode(new Uint8Array(content));
  if (text.includes("\0") || text.startsWith("%PDF-")) throw new Error(`${file.name} is neither plain text nor a picture. Save it as text first.`);
  if (file.size > MAX_TEXT_BYTES) throw new Error(`${file.name} is over ${bytes(MAX_TEXT_BYTES)}. Attach a part of it.`);
  if (!text.trim()) throw new Error(`${file.name} is empty.`);
  return text.replace(/\r\n?/g, "\n");
}

/** UTF-16 with its byte order mark, or UTF-8, or else what Windows saves as "ANSI". */
function decode(content) {
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[content.subarray(0, 2).join()] ?? "utf-8";
  try {
    return new TextDecoder(encoding, { fatal: true }).decode(content);
  } catch {
    return new TextDecoder("windows-1252").decode(content);
  }
}

/** With `onChange`, which gets the list that changed, each can be removed. */
export function Attachments({ pictures = [], files = [], onChange }) {
  if (!pictures.length && !files.length) return null;
  const remover = (name, fields) => onChange && html`<${Button} kind="small plain" icon="x" label="Remove ${name}" onClick=${() => onChange(fields)} />`;
  return html`
    <ul class="attachments" aria-label="Attachments">
      ${pictures.map((src, index) => html`
        <li><img src=${src} alt="Picture ${index + 1}" />${remover(`picture ${index + 1}`, { pictures: pictures.toSpliced(index, 1) })}</li>`)}
      ${files.map(({ name, text }, index) => html`
        <li class="file">
          <${Icon} name="file-text" /><span>${name}</span><small class="quiet">${bytes(text.length)}</small>
          ${remover(name, { files: files.toSpliced(index, 1) })}
        </li>`)}
    </ul>`;
}
