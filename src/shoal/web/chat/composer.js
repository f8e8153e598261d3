// Where a question is written.

import { useAction } from "../shared/actions.js";
import { Button, Icon, Notice } from "../shared/components.js";
import { bytes } from "../shared/format.js";
import { html, useEffect, useRef, useState } from "../shared/ui.js";
import { isBlank } from "./thread.js";

const BLANK = { text: "", pictures: [], files: [] };

export const hasKeyboard = () => matchMedia("(hover: hover)").matches;

/** Enter submits, except on a phone, which has no other way to start a line. */
export function submitOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || !hasKeyboard()) return;
  event.preventDefault();
  event.target.form.requestSubmit();
}

/** Each chat keeps its own draft. Files may be dropped anywhere in `dropZone`. */
export function Composer({ chat, readsPictures, reply, dropZone, onSend }) {
  const [drafts, setDrafts] = useState({});
  const draft = drafts[chat.id] ?? BLANK;
  const revise = (fields) => setDrafts((all) => {
    const latest = all[chat.id] ?? BLANK;
    return { ...all, [chat.id]: { ...latest, ...fields(latest) } };
  });
  const [input, chooser] = [useRef(), useRef()];
  const attach = useAction(async (chosen) => {
    const results = await Promise.allSettled(chosen.map(readAttachment));
    for (const { value } of results.filter((result) => result.value)) {
      revise(({ pictures, files }) => ({ pictures: [...pictures, ...value.pictures], files: [...files, ...value.files] }));
    }
    const refusals = results.flatMap(({ reason }) => reason?.message ?? []);
    if (refusals.length) throw new Error(refusals.join(" "));
  });
  function receive(event, { files }) {
    if (!files.length) return;
    event.preventDefault();
    attach.run([...files]);
  }
  useEffect(() => {
    attach.clear();
    dropZone.current.ondragover = (event) => void (event.dataTransfer.types.includes("Files") && event.preventDefault());
    dropZone.current.ondrop = (event) => receive(event, event.dataTransfer);
  }, [chat.id]);

  const isUnreadable = draft.pictures.length > 0 && !readsPictures;
  const canSend = chat.model && !reply && !isBlank(draft) && !isUnreadable && !attach.isBusy;
  function submit(event) {
    event.preventDefault();
    if (!canSend) return;
    onSend(draft);
    revise(() => BLANK);
    attach.clear();
  }
  function choose({ target }) {
    attach.run([...target.files]);
    target.value = "";
  }
  // Cells from a spreadsheet come with a picture of themselves, and their text is what was meant.
  const paste = (event) => event.clipboardData.types.includes("text/rtf") || receive(event, event.clipboardData);
  return html`
    <form id="composer" class="stack tight" onSubmit=${submit}>
      <${Notice}>${attach.error}<//>
      <${Notice}>${isUnreadable && `${chat.model} reads no pictures. Choose a model that does, or remove them.`}<//>
      <div class="box">
        <${Attachments} ...${draft} onChange=${(fields) => (revise(() => fields), input.current.focus())} />
        <div class="row">
          <input ref=${chooser} type="file" multiple hidden onChange=${choose} />
          <${Button} kind="plain" icon="paperclip" label="Attach pictures or text files" onClick=${() => chooser.current.click()} />
          <textarea ref=${input} rows="1" aria-label="Message" placeholder="Write a message" dir="auto" value=${draft.text}
            onInput=${({ target: { value } }) => revise(() => ({ text: value }))} onKeyDown=${submitOnEnter} onPaste=${paste} />
          <${Button} kind="primary" icon=${reply ? "square" : "arrow-up"} label=${reply ? "Stop" : "Send"}
            aria-disabled=${!reply && !canSend} onClick=${reply ? reply.stop : submit} />
        </div>
      </div>
    </form>`;
}

// Pictures and text files in a question.

const LONGEST_SIDE = 1536; // pixels; a phone's photograph has far more than a model reads
const MAX_TEXT_BYTES = 4e6; // about a million tokens

/** What a file adds to a question: `{pictures, files}`. */
async function readAttachment(file) {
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
