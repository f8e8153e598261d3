// The chat view.

import { call, events } from "./api.js";
import { $, counted, make, notify, number, setOptions, on, showingErrors, show } from "./dom.js";
import * as history from "./history.js";
import { markdown } from "./markdown.js";

const LONGEST_SIDE = 1536; // pixels; a phone's photograph would fill the browser's storage

let chat = history.all()[0] ?? history.fresh();
let pictures = []; // data URLs, for the next message
let reply = null; // the AbortController of the one that is streaming

export function update({ models, catalog }) {
  const loaded = (name) => models.find((model) => model.name === name);
  const names = catalog.filter((each) => each.details.family !== "bert").map((each) => each.name);
  setOptions($("#model"), names.sort((a, b) => !loaded(a) - !loaded(b)));
  $("#attach").hidden = loaded($("#model").value)?.accepts_images === false;
}

const settings = () => Object.fromEntries(new FormData($("#settings")));

function request() {
  const { system, ...numbers } = settings();
  const turns = chat.messages.filter((each) => each.text || each.pictures?.length).map(({ role, text, pictures = [] }) => {
    const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
    return { role, content: parts.length ? [...parts, { type: "text", text }] : text };
  });
  return {
    ...Object.fromEntries(Object.entries(numbers).filter(([, value]) => value).map(([name, value]) => [name, Number(value)])),
    model: $("#model").value,
    messages: [...(system ? [{ role: "system", content: system }] : []), ...turns],
    stream: true,
    stream_options: { continuous_usage_stats: true },
  };
}

async function send() {
  const question = { role: "user", text: $("#prompt").value, pictures };
  if (reply || !(question.text.trim() || pictures.length)) return;
  const askedIn = chat; // the user may open another chat meanwhile
  const answer = { role: "assistant", text: "", reasoning: "", note: "" };
  askedIn.messages.push(question, answer);
  compose("", []);
  notify("");
  setReply(new AbortController());
  try {
    await stream(answer);
  } catch (error) {
    if (error.name !== "AbortError") notify(error.message);
    if (answer.text || answer.reasoning) {
      answer.note += error.name === "AbortError" ? " · stopped" : " · failed";
    } else {
      // Nothing came, so the question goes back to be sent again.
      askedIn.messages.splice(-2);
      if (askedIn === chat && !$("#prompt").value) compose(question.text, question.pictures);
    }
  }
  setReply(null);
  if (askedIn.messages.length) history.save(askedIn);
  drawHistory();
}

async function stream(answer) {
  const began = performance.now();
  let first, frame;
  for await (const event of events(await call("v1/chat/completions", { json: request(), signal: reply.signal }))) {
    const [{ delta, finish_reason }] = event.choices;
    const [now, tokens] = [performance.now(), event.usage.completion_tokens];
    first ??= now;
    answer.text += delta.content ?? "";
    answer.reasoning += delta.reasoning_content ?? "";
    const speed = event.timings?.predicted_per_second ?? (now - first > 200 ? ((tokens - 1) * 1000) / (now - first) : 0);
    answer.note = [
      `first token ${((first - began) / 1000).toFixed(2)} s`,
      speed && `${number(speed)} tokens/s`,
      counted(tokens, "token"),
      finish_reason === "length" && "cut off at the limit",
    ].filter(Boolean).join(" · ");
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(drawLatest);
  }
}

function setReply(controller) {
  reply = controller;
  $("#send").hidden = Boolean(reply);
  $("#stop").hidden = !reply;
  $("#messages").ariaBusy = Boolean(reply);
  if (!$("#chat-view").hidden && matchMedia("(hover: hover)").matches) $("#prompt").focus();
  drawMessages();
}

function compose(text, urls) {
  $("#prompt").value = text;
  pictures = urls;
  $("#attached").replaceChildren(...pictures.map((src, index) => {
    const onclick = () => compose($("#prompt").value, pictures.toSpliced(index, 1));
    return make("button", { type: "button", title: "Remove", onclick }, make("img", { src, alt: `Remove picture ${index + 1}` }));
  }));
}

async function attach(files) {
  for (const file of files) {
    const image = await createImageBitmap(file).catch(() => {
      throw new Error(`${file.name} is not a picture that this browser reads; use PNG, JPEG or WebP`);
    });
    const scale = Math.min(1, LONGEST_SIDE / Math.max(image.width, image.height));
    const canvas = make("canvas", { width: Math.ceil(image.width * scale), height: Math.ceil(image.height * scale) });
    const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white" });
    context.fillRect(0, 0, canvas.width, canvas.height);
    context.drawImage(image, 0, 0, canvas.width, canvas.height);
    compose($("#prompt").value, [...pictures, canvas.toDataURL("image/jpeg", 0.9)]);
  }
}

function bubble({ role, text, pictures = [], reasoning, note }) {
  if (role === "user") return make("div.message.card.user", {}, pictures.map((src) => make("img", { src, alt: "Your picture" })), text);
  return make(
    "div.message.card.assistant", {},
    reasoning && make("details.quiet", { open: text ? null : "" }, make("summary", {}, "Reasoning"), markdown(reasoning)),
    make("div.text", {}, markdown(text)),
    make("div.quiet.note", {}, note || "Waiting for the first token"),
  );
}

function drawMessages() {
  const hint = make("p.empty", {}, "Ask anything. Chats are kept in this browser only.");
  show($("#messages"), chat.messages.length ? chat.messages.map(bubble) : hint);
  $("#messages").scrollTop = $("#messages").scrollHeight;
}

function drawLatest() {
  const list = $("#messages");
  const isAtEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 60;
  if (chat.messages.length) show(list.lastElementChild, [...bubble(chat.messages.at(-1)).childNodes].filter((node) => node instanceof Element));
  if (isAtEnd) list.scrollTop = list.scrollHeight;
}

function open(other) {
  reply?.abort();
  chat = other;
  drawMessages();
  drawHistory();
}

function drawHistory() {
  $("#chats").replaceChildren(...history.all().map((each) => {
    const title = each.messages[0].text.slice(0, 80) || "Picture";
    const remove = () => {
      history.remove(each.id);
      if (each.id === chat.id) chat.messages = [];
      each.id === chat.id ? open(history.fresh()) : drawHistory();
    };
    return make(
      "li", {},
      make("button", { type: "button", "aria-current": each.id === chat.id, onclick: () => open(each) }, title),
      make("button.quiet", { type: "button", "aria-label": `Delete ${title}`, onclick: remove }, "×"),
    );
  }));
}

on("#composer", "submit", send);
on("#stop", "click", () => reply?.abort());
on("#new-chat", "click", () => open(history.fresh()));
on("#attach", "click", () => $("#pictures").click());
on("#pictures", "change", ({ target }) => attach([...target.files]).finally(() => (target.value = "")));
on("#prompt", "paste", ({ clipboardData }) => attach([...clipboardData.files]));
on("#prompt", "keydown", (event) => {
  if (event.key === "Escape") reply?.abort();
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  return send();
});
on("#settings", "input", () => localStorage.setItem("shoal.settings.1", JSON.stringify(settings())));
addEventListener("storage", drawHistory);
addEventListener("pagehide", () => reply && history.save(chat));
showingErrors(() => {
  const stored = JSON.parse(localStorage.getItem("shoal.settings.1") ?? "{}");
  for (const field of $("#settings").elements) field.value = stored[field.name] ?? "";
})();
$("#history").open = matchMedia("(min-width: 44rem)").matches;
open(chat);
