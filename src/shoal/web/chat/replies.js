// Requests answers from the server. A reply is an answer that is still streaming. It continues when the user opens another
// chat or view, and is saved as it arrives.

import { call, readEvents } from "../shared/server.js";
import { store } from "../shared/ui.js";
import { changeChat, findChat } from "./history.js";
import { childrenOf, fullText, isBlank, newId, pathTo, withMessage } from "./thread.js";

const DRAW_MS = 60, SAVE_MS = 1000;

/** By chat id, the replies that this tab is receiving: {answer, progress, stop}. */
export const replies = store({});
/** By chat id, the error of the chat's latest reply, if that failed. */
export const failures = store({});

function setEntry(entries, id, value) {
  const { [id]: _, ...others } = entries.get();
  entries.set(value ? { ...others, [id]: value } : others);
}

export const clearFailure = (id) => setEntry(failures, id, null);

function requestBody({ model, settings: { system, reasoning_effort, ...numbers } }, thread) {
  const turns = [];
  for (const message of thread.filter((each) => each.role === "user" || each.text)) {
    // An unanswered question is joined to the next one, since many chat templates require the roles to alternate.
    if (turns.at(-1)?.[0].role === message.role) turns.at(-1).push(message);
    else turns.push([message]);
  }
  const messages = turns.map((turn) => {
    const text = turn.map(fullText).join("\n\n");
    const pictures = turn.flatMap((message) => message.pictures ?? []).map((url) => ({ type: "image_url", image_url: { url } }));
    return { role: turn[0].role, content: pictures.length ? [...pictures, { type: "text", text }] : text };
  });
  return {
    ...Object.fromEntries(Object.entries(numbers).filter(([, value]) => value).map(([name, value]) => [name, Number(value)])),
    model,
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    reasoning_effort: reasoning_effort || undefined,
    stream: true,
    timings_per_token: true,
    return_progress: true,
  };
}

/** `schedule` runs `work` as soon as `interval` ms have passed since its last run. `cancel` drops a scheduled run. */
function throttled(work, interval) {
  let timer, last = -Infinity;
  function run() {
    [timer, last] = [null, performance.now()];
    work();
  }
  return { schedule: () => (timer ??= setTimeout(run, last + interval - performance.now())), cancel: () => clearTimeout(timer) };
}

/** Starts an answer to a question, which may be new to the chat. Returns the answer's id. */
export function ask(chat, question) {
  const answer = { id: newId(), parent: question.id, role: "assistant", model: chat.model, text: "", reasoning: "", ending: "unfinished" };
  const changed = Date.now();
  const questionSaved = changeChat(chat, (latest) => {
    // Earlier answers to this question that are empty and have no follow-up are dropped, not kept as versions.
    const isEmptyAnswer = (each) => each.parent === question.id && isBlank(each) && !childrenOf(latest.messages, each.id).length;
    const messages = [question, answer].reduce(withMessage, latest.messages.filter((each) => !isEmptyAnswer(each)));
    return { ...latest, model: chat.model, changed, messages };
  });
  stream(chat.id, requestBody(chat, pathTo(withMessage(chat.messages, question), question.id)), answer, questionSaved);
  return answer.id;
}

async function stream(id, json, answer, questionSaved) {
  const [controller, began] = [new AbortController(), performance.now()];
  let progress;
  const draw = () => setEntry(replies, id, { answer, progress, stop });
  function save() {
    const [chat, message] = [findChat(id), answer];
    if (chat) changeChat(chat, (latest) => ({ ...latest, messages: withMessage(latest.messages, message) }));
  }
  const drawing = throttled(draw, DRAW_MS);
  const saving = throttled(() => (findChat(id) ? save() : stop()), SAVE_MS); // another tab may delete the chat
  function end(ending) {
    drawing.cancel();
    saving.cancel();
    removeEventListener("beforeunload", save);
    answer = { ...answer, ending };
    save();
    setEntry(replies, id, null);
  }
  function stop() {
    controller.abort();
    end("stopped");
  }
  addEventListener("beforeunload", save);
  clearFailure(id);
  draw();
  try {
    await questionSaved;
    let reason;
    for await (const event of readEvents(await call("v1/chat/completions", { json, signal: controller.signal }))) {
      if (controller.signal.aborted) break;
      const [{ delta, finish_reason }] = event.choices;
      progress = event.prompt_progress;
      reason ??= finish_reason;
      if (!progress) {
        answer = withDelta(answer, delta, event.timings, (performance.now() - began) / 1000);
        saving.schedule();
      }
      drawing.schedule();
    }
    if (!controller.signal.aborted) end(reason);
  } catch (error) {
    if (controller.signal.aborted) return;
    setEntry(failures, id, error);
    end("failed");
  }
}

/** The answer with one more streamed event in it, which arrived `seconds` after the request began. */
function withDelta(answer, { content, reasoning_content }, timings, seconds) {
  const firstToken = answer.timings?.firstToken ?? seconds;
  return {
    ...answer,
    text: answer.text + (content ?? ""),
    reasoning: answer.reasoning + (reasoning_content ?? ""),
    timings: {
      ...answer.timings,
      firstToken,
      ...(reasoning_content && { thinking: seconds - firstToken }),
      ...(timings && {
        speed: timings.predicted_per_second,
        tokens: timings.predicted_n,
        cached: timings.cache_n,
        prompt: timings.cache_n + timings.prompt_n,
      }),
    },
  };
}
