// The form in which a question is written, and the pictures and documents that are attached to it.

import { useAction } from "../shared/actions.js";
import { Button, Icon, Notice } from "../shared/components.js";
import { bytes } from "../shared/format.js";
import { callJson } from "../shared/server.js";
import { html, useEffect, useRef } from "../shared/ui.js";
import { changePlace, EMPTY_DRAFT, placeOf } from "./tab.js";
import { isBlank } from "./thread.js";

export const hasKeyboard = () => matchMedia("(hover: hover)").matches;

/** Enter submits the form, except on a phone, where it is the only way to start a new line. */
export function submitOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || !hasKeyboard()) return;
  event.preventDefault();
  event.target.form.requestSubmit();
}

/** Each chat keeps its own draft. Files may be dropped anywhere in `dropZone`. */
export function Composer({ chat, readsPictures, reply, dropZone, onSend }) {
  const { draft } = placeOf(chat.id);
  const updateDraft = (fields) => changePlace(chat.id, (place) => ({ draft: { ...place.draft, ...fields(place.draft) } }));
  const [input, fileInput] = [useRef(), useRef()];
  const attach = useAction(async (chosen) => {
    const results = await Promise.allSettled(chosen.map((file) => readAttachment(file, readsPictures)));
    for (const { value } of results.filter((result) => result.value)) {
      updateDraft(({ pictures, files }) => ({ pictures: [...pictures, ...value.pictures], files: [...files, ...value.files] }));
    }
    const refusals = results.flatMap(({ reason }) => reason?.message ?? []);
    if (refusals.length) throw new Error(refusals.join(" "));
  });
  function attachFrom(event, { files }) {
    if (!files.length) return;
    event.preventDefault();
    attach.run([...files]);
  }
  useEffect(() => {
    attach.clear();
    dropZone.current.ondragover = (event) => void (event.dataTransfer.types.includes("Files") && event.preventDefault());
    dropZone.current.ondrop = (event) => attachFrom(event, event.dataTransfer);
  }, [chat.id]);

  const hasUnreadablePictures = draft.pictures.length > 0 && !readsPictures;
  const canSend = chat.model && !reply && !isBlank(draft) && !hasUnreadablePictures && !attach.isBusy;
  function submit(event) {
    event.preventDefault();
    if (!canSend || placeOf(chat.id).draft !== draft) return; // a second submit may come before the redraw
    onSend(draft);
    updateDraft(() => EMPTY_DRAFT);
    attach.clear();
    if (hasKeyboard()) input.current.focus();
  }
  function choose({ target }) {
    attach.run([...target.files]);
    target.value = "";
  }
  // A spreadsheet copies cells as both rich text and a picture. Paste the text then, and attach nothing.
  const paste = (event) => event.clipboardData.types.includes("text/rtf") || attachFrom(event, event.clipboardData);
  return html`
    <form id="composer" class="stack tight" onSubmit=${submit}>
      <${Notice}>${attach.error}<//>
      <${Notice}>${hasUnreadablePictures && `${chat.model} can't read pictures. Choose a model that can, or remove them.`}<//>
      <div class="box">
        <${Attachments} ...${draft} onChange=${(fields) => (updateDraft(() => fields), input.current.focus())} />
        <div class="row">
          <input ref=${fileInput} type="file" multiple hidden onChange=${choose} />
          <${Button} kind="plain" icon="paperclip" label="Attach pictures, PDFs or text files" onClick=${() => fileInput.current.click()} />
          <textarea ref=${input} rows="1" aria-label="Message" placeholder="Write a message" dir="auto" value=${draft.text}
            onInput=${({ target: { value } }) => updateDraft(() => ({ text: value }))} onKeyDown=${submitOnEnter} onPaste=${paste} />
          <${Button} kind="primary" icon=${reply ? "square" : "arrow-up"} label=${reply ? "Stop" : "Send"}
            aria-disabled=${!reply && !canSend} onClick=${reply ? reply.stop : submit} />
        </div>
      </div>
    </form>`;
}

const LONGEST_SIDE = 1536; // pixels; larger pictures are scaled down, since models read far fewer than a camera takes
const MAX_PDF_BYTES = 23 * 2 ** 20;
const MAX_TEXT_BYTES = 4e6; // about a million tokens

/** Reads a file as `{pictures, files}`, to be added to a draft. */
async function readAttachment(file, readsPictures) {
  if (file.type.startsWith("image/") && file.type !== "image/svg+xml") return { pictures: [await readPicture(file)], files: [] };
  if ((await file.slice(0, 5).text().catch(() => "")) === "%PDF-") return readPdf(file, readsPictures);
  return { pictures: [], files: [{ name: file.name, text: await readText(file) }] };
}

/** The server reads it. A page that has no text comes back as a picture. */
async function readPdf(file, readsPictures) {
  if (file.size > MAX_PDF_BYTES) throw new Error(`${file.name} is over ${bytes(MAX_PDF_BYTES)}. Attach a part of it.`);
  const data = await new Promise((resolve, reject) => {
    const onerror = () => reject(new Error(`${file.name} can't be read.`));
    Object.assign(new FileReader(), { onload: ({ target }) => resolve(target.result), onerror }).readAsDataURL(file);
  });
  const { text, pictures } = await callJson("/dashboard/document", { json: { name: file.name, data, with_pictures: readsPictures } });
  return { pictures, files: [{ name: file.name, text }] };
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
  if (text.includes("\0")) throw new Error(`${file.name} is not plain text, a PDF or a picture. Save it as one of those first.`);
  if (file.size > MAX_TEXT_BYTES) throw new Error(`${file.name} is over ${bytes(MAX_TEXT_BYTES)}. Attach a part of it.`);
  if (!text.trim()) throw new Error(`${file.name} is empty.`);
  return text.replace(/\r\n?/g, "\n");
}

/** Decodes UTF-16 if there is a byte order mark, and otherwise UTF-8. Falls back to Windows-1252. */
function decode(content) {
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[content.subarray(0, 2).join()] ?? "utf-8";
  try {
    return new TextDecoder(encoding, { fatal: true }).decode(content);
  } catch {
    return new TextDecoder("windows-1252").decode(content);
  }
}

/** With `onChange`, each attachment has a Remove button, which calls it with the new `{pictures}` or `{files}`. */
export function Attachments({ pictures = [], files = [], onChange }) {
  if (!pictures.length && !files.length) return null;
  const removeButton = (name, fields) => onChange && html`<${Button} kind="small plain" icon="x" label="Remove ${name}" onClick=${() => onChange(fields)} />`;
  return html`
    <ul class="attachments" aria-label="Attachments">
      ${pictures.map((src, index) => html`
        <li><img src=${src} alt="Picture ${index + 1}" />${removeButton(`picture ${index + 1}`, { pictures: pictures.toSpliced(index, 1) })}</li>`)}
      ${files.map(({ name, text }, index) => html`
        <li class="file">
          <${Icon} name="file-text" /><span>${name}</span><small class="muted">${bytes(text.length)}</small>
          ${removeButton(name, { files: files.toSpliced(index, 1) })}
        </li>`)}
    </ul>`;
}
