// Requests answers from the server. A reply is an answer that is still streaming. It continues when the user opens another
// chat or view, and is saved as it arrives.

import { call, ConnectionError, readEvents, refresh } from "../shared/server.js";
import { store } from "../shared/ui.js";
import { changeChat, chats, findChat } from "./history.js";
import { childrenOf, fullText, isBlank, newId, pathTo, wasRefused, withMessage } from "./thread.js";

const DRAW_MS = 60, SAVE_MS = 1000;

/** By chat id, the replies that this tab is receiving: {answer, progress, stop}. */
export const replies = store({});

function setReply(id, reply) {
  const { [id]: _, ...others } = replies.get();
  replies.set(reply ? { ...others, [id]: reply } : others);
}

function requestBody({ model, settings: { system, reasoning_effort, ...numbers } }, thread) {
  const turns = [];
  for (const message of thread) {
    if (wasRefused(message)) turns.pop();
    if (message.role !== "user" && !message.text) continue;
    // A question that was stopped before its answer joins the next one, since many chat templates need the roles to alternate.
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

/** Starts an answer to a question, which may be new to the chat. Returns the ids of the answer's thread. */
export function ask(chat, question, { mayDownload = false } = {}) {
  const answer = { id: newId(), parent: question.id, role: "assistant", model: chat.model, text: "", reasoning: "", ending: "unfinished" };
  const changed = Date.now();
  const questionSaved = changeChat(chat.id, (latest) => {
    // Earlier answers to this question that are empty and have no follow-up are dropped, not kept as versions.
    const isEmptyAnswer = (each) => each.parent === question.id && isBlank(each) && !childrenOf(latest.messages, each.id).length;
    const messages = [question, answer].reduce(withMessage, latest.messages.filter((each) => !isEmptyAnswer(each)));
    return { ...latest, model: chat.model, changed, messages };
  }, chat);
  const thread = pathTo(withMessage(chat.messages, question), question.id);
  stream(chat.id, { json: requestBody(chat, thread), mayDownload }, answer, questionSaved);
  return [...thread, answer].map(({ id }) => id);
}

async function stream(id, request, answer, questionSaved) {
  const [controller, began] = [new AbortController(), performance.now()];
  let progress;
  const draw = () => setReply(id, { answer, progress, stop });
  function save() {
    const message = answer;
    // If the chat was deleted and begun again, the question is gone.
    const hasQuestion = ({ messages }) => messages.some((each) => each.id === message.parent);
    changeChat(id, (latest) => (hasQuestion(latest) ? { ...latest, messages: withMessage(latest.messages, message) } : latest));
  }
  const [drawing, saving] = [throttled(draw, DRAW_MS), throttled(save, SAVE_MS)];
  const stopWatching = chats.subscribe(() => findChat(id) || stop()); // another tab may delete the chat
  function end(ending, error) {
    drawing.cancel();
    saving.cancel();
    stopWatching();
    removeEventListener("beforeunload", save);
    answer = { ...answer, ending, ...(error && { error }) };
    save();
    setReply(id, null);
  }
  function stop() {
    if (replies.get()[id]?.stop !== stop) return; // it has ended already
    controller.abort();
    end("stopped");
  }
  addEventListener("beforeunload", save);
  draw();
  try {
    await questionSaved;
    let reason;
    for await (const event of readEvents(await call("v1/chat/completions", { ...request, signal: controller.signal }))) {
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
    if (error.type === "not_found_error") refresh(); // the page's list of models is out of date
    end("failed", { message: error instanceof ConnectionError ? "The server didn't answer." : error.message, type: error.type });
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
