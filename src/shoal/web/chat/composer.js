// Where a question is written.

import { useAction } from "../shared/actions.js";
import { Button, Notice } from "../shared/components.js";
import { html, useEffect, useRef, useState } from "../shared/ui.js";
import { Attachments, readAttachment } from "./attachments.js";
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
